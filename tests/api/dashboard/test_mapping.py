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


@pytest.mark.further
def test_the_form_builds_a_list_of_sources_and_fixes_one_of_them(embedded, visit, tiny):
    user = embedded.as_new_user("mixer")
    rows = user.upload(b'{"prompt": "red", "completion": "blue"}\n{oops}\n')
    page = visit(user, f"new?file={rows}", refusals=["400", "422"])
    train = page.locator('[data-path="data.train"]')
    train.get_by_text("Several", exact=True).click()
    field(page, "data.train.0.weight").fill("3")
    field(page, "data.train.0.name").fill(MARKUP)
    press(page, "Add a source")
    page.locator('[data-path="data.train.1"]').get_by_text("Sample", exact=True).click()
    field(page, "model").fill(str(tiny()))
    press(page, "Plan")
    page.get_by_role("alert").get_by_role("button").first.click()  # the fix that skips bad rows
    table = page.get_by_role("table", name="Sources")
    expect(table).to_contain_text(MARKUP)
    expect(table).to_contain_text("1 of 2")
    first = {"file": rows, "weight": 3, "name": MARKUP, "on_bad_row": "skip"}
    assert submitted(page, user)["data"]["train"] == [first, {"sample": "tickets"}]
    user.post(f"/jobs/{page.url.split('/')[-1]}/cancel")
