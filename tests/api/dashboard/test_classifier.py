"""A classifier and a teacher in the dashboard's form, plan and report."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, drop, field
from tests.support.dashboard import sent_by_curl, submitted
from tests.support.tiny import jsonl, labelled_rows, make_encoder


@pytest.mark.further
def test_the_form_trains_a_classifier_whose_pages_show_its_labels(embedded, visit):
    user = embedded.as_new_user("classifies-in-a-browser")
    rows = [r | {"label": r["label"].replace("colour", MARKUP)} for r in labelled_rows()]
    page = visit(user, "new")
    field(page, "model").fill(str(make_encoder(embedded.folder / "in-a-browser")))
    field(page, "algorithm").select_option(label="Distillation")
    field(page, "algorithm.teacher").fill("prod")
    assert json.loads(sent_by_curl(page, user))["algorithm"] == {
        "name": "distill",
        "teacher": "prod",
    }

    field(page, "algorithm").select_option(label="Classifier")
    field(page, "training.epochs").fill("1")
    drop(page, "rows.jsonl", jsonl(rows))
    expect(page.get_by_role("table", name="Labels")).to_contain_text(MARKUP, timeout=120_000)
    submitted(page, user)
    job = user.succeed(page.url.split("/")[-1])
    page = visit(user, f"jobs/{job['id']}?tab=report")
    expect(page.get_by_role("table", name="Figures of each label")).to_contain_text(MARKUP)
    expect(page.get_by_role("link", name="Predict")).to_be_visible()
    expect(page.get_by_role("main").get_by_role("link", name="Chat")).to_have_count(0)
