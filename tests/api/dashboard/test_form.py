"""The dashboard's form: the spec that is sent is the one that was meant."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, drop, field, press
from tests.support.dashboard import sent_by_curl, submitted

pytestmark = pytest.mark.xdist_group("requests")


def unfold_all(page):
    expect(field(page, "model")).to_be_visible()
    page.locator("details").evaluate_all("folds => folds.forEach(fold => fold.open = true)")


def spelt(spec):
    """Tells 50.0 from 50."""
    return json.dumps(spec, sort_keys=True)


def test_the_form_sends_what_was_set_and_shows_a_refusal_at_its_field(api, visit):
    user = api.as_new_user("former")
    page = visit(user, "new", refusals=["422", "503"])
    press(page, "Sample")
    field(page, "model").fill("some/model")
    field(page, "name").fill(MARKUP)
    field(page, "algorithm").select_option(label="GRPO")
    field(page, "lora").select_option(label="All weights")
    press(page, "Add a grader")
    field(page, "algorithm.graders.0").select_option(label="regex")
    field(page, "algorithm.graders.0.pattern").fill(r"\d+'")
    settings = page.get_by_text("Settings of GRPO")
    settings.click()
    group_size = field(page, "algorithm.group_size")
    group_size.fill("four")
    settings.click()
    press(page, "Submit")
    expect(group_size).to_be_focused()
    expect(group_size).to_have_accessible_description(re.compile("valid integer"))
    group_size.fill("")

    grader = {"type": "regex", "pattern": r"\d+'"}
    spec = {"model": "some/model", "name": MARKUP, "lora": None}
    spec |= {"data": {"train": {"sample": "tickets"}}, "training": {"epochs": "auto"}}
    spec |= {"algorithm": {"name": "grpo", "graders": [grader]}}
    assert json.loads(sent_by_curl(page, api)) == spec

    press(page, "Submit")
    for button, status in (("Pause", "Paused"), ("Resume", "Validating")):
        press(page, button)
        expect(page.locator(".page-header .dotted")).to_have_text(status)
    press(page, "Cancel")
    press(page, "Cancel the job")
    expect(page.get_by_role("button", name="Retry")).to_be_visible()
    [job] = user.get("/jobs")["data"]
    assert (job["status"], job["submitted_spec"]) == ("cancelled", spec)
    press(page, "Clone", "link")
    press(page, "JSON")
    assert json.loads(page.get_by_label("The spec as JSON").input_value()) == spec


def test_a_clone_keeps_each_number_and_line_break_through_edits_and_a_reload(api, visit):
    user = api.as_new_user("cloner")
    spec = {
        "model": "some/model",
        "name": "a\x9bb",
        "data": {"train": {"sample": "tickets"}},
        "algorithm": {"name": "grpo", "graders": [{"type": "exact"}], "stop": ["\n\n", "END"]},
        "config_overrides": {"softcap": 50.0, "long": 2**63 + 1, "layers": 2},
        "metadata": {"a=b": " c "},
    }
    page = visit(user, f"jobs/{user.submit(spec)}?tab=spec", refusals=["503"])
    shown = page.get_by_label("As submitted", exact=True).inner_text()
    assert spelt(json.loads(shown)) == spelt(spec)
    press(page, "Clone", "link")
    unfold_all(page)
    for path in ("algorithm.stop", "config_overrides", "metadata"):
        field(page, path).press("Control+End")
        page.keyboard.type(" ")
    assert spelt(json.loads(sent_by_curl(page, api))) == spelt(spec)
    page.reload()
    assert spelt(submitted(page, user)) == spelt(spec)


def test_nothing_is_sent_while_a_label_is_unread_or_a_file_is_on_its_way(api, visit):
    user = api.as_new_user("hasty")
    page = visit(user, f"new?file={user.upload(b'old')}", refusals=["503"])
    field(page, "model").fill("some/model")
    labels, fold = field(page, "metadata"), page.get_by_text("exports and labels")
    for text, problem in (("team", "as key=value"), ("a=1\na=2", "given twice")):
        unfold_all(page)
        labels.fill(text)
        fold.click()
        press(page, "Submit")
        expect(labels).to_be_focused()
        expect(labels).to_have_accessible_description(re.compile(problem))
    labels.fill("a=1=2")

    held = []
    page.route("**/v1/files", lambda route: held.append(route))
    drop(page, "new.jsonl", b"new")
    press(page, "Submit")
    expect(page.locator("input[type=file]").first).to_be_focused()
    assert user.get("/jobs")["data"] == []
    held[0].continue_()
    expect(page.get_by_role("progressbar", name="Upload")).to_have_count(0)
    spec = submitted(page, user)
    assert user.http.get(f"/files/{spec['data']['train']}/content").content == b"new"
    assert spec["metadata"] == {"a": "1=2"}


def test_an_evaluation_asks_for_held_out_data_and_not_for_training(api, visit):
    user = api.as_new_user("evaluator")
    page = visit(user, "new", refusals=["503"])
    field(page, "model").fill("some/model")
    field(page, "algorithm").select_option(label="Evaluation")
    expect(field(page, "training.epochs")).to_be_hidden()
    press(page, "Sample")
    assert submitted(page, user) == {
        "model": "some/model",
        "algorithm": {"name": "evaluate"},
        "data": {"eval": {"sample": "tickets"}},
    }
