"""The form asks what to train before it submits a table such as text,label."""

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, field, press
from tests.support.dashboard import submitted
from tests.support.rig import further

pytestmark = pytest.mark.xdist_group("sqlite")


@pytest.mark.parametrize(
    ("choice", "columns", "trained"),
    [
        ("Answer “text” with “label”", {"prompt": "text", "completion": "label"}, "red<|end|>"),
        further("Train on “text” alone", {"text": "text"}, "Say red."),
    ],
)
def test_submit_waits_for_the_choice(embedded, visit, tiny, choice, columns, trained):
    user = embedded.as_new_user(f"mapper{len(columns)}")
    table = user.upload(b"text,label\nSay red.,red\nSay blue.,blue\n")
    page = visit(user, f"new?file={table}")
    field(page, "model").fill(str(tiny()))
    field(page, "name").fill(MARKUP)  # so that no plan of this very spec is at hand
    press(page, "Submit")
    expect(page.get_by_role("alert")).to_contain_text("Nothing was submitted")
    expect(page.get_by_role("group", name="The table")).to_contain_text("Say blue.")
    assert user.get("/jobs")["data"] == []

    press(page, choice)
    expect(page.locator(".preview mark").first).to_contain_text(trained)
    expect(page.get_by_role("group", name="Choose what to train")).to_have_count(0)
    assert submitted(page, user)["data"] == {"train": table, "columns": columns}
    user.succeed(page.url.split("/")[-1])
