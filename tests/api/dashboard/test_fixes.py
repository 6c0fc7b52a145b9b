"""The form offers fixes as buttons, and changes no setting unseen."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.support.api_requests import SAMPLE
from tests.support.browser import MARKUP, drop, field, press
from tests.support.dashboard import sent_by_curl
from tests.support.tiny import echo_rows, jsonl

on_the_api = pytest.mark.xdist_group("requests")


@pytest.mark.slow
def test_columns_are_mapped_and_bad_rows_seen_and_skipped(embedded, visit, tiny):
    rows = [{"aa": row["prompt"], "bb": row["completion"]} for row in echo_rows(30)]
    rows += [{"aa": f"{MARKUP} {number}", "bb": ""} for number in range(125)]
    file_id = embedded.upload(jsonl(rows))
    page = visit(embedded, f"new?file={file_id}", refusals=["422"])
    field(page, "model").fill(str(tiny()))
    press(page, "Plan")
    expect(page.get_by_role("group", name="First rows")).to_contain_text(rows[0]["aa"])
    field(page, "data.columns.prompt").select_option(label="aa")
    field(page, "data.columns.completion").select_option(label="bb")
    press(page, "Plan")

    plan, at_field = (
        page.get_by_role("region", name="Plan"),
        page.locator("[data-path='data.train']"),
    )
    expect(at_field).to_contain_text("set On bad row to “skip”.")
    press(plan, "Find all bad rows")
    plan.get_by_text("Show them").click()
    for start in range(21, 125, 20):
        press(plan, "Next")
        expect(plan).to_contain_text(f"{start} to ")
    expect(page.get_by_role("group", name="Rows left out")).to_contain_text(f"{MARKUP} 124")
    press(at_field, "Set On bad row to “skip”")
    expect(plan).to_contain_text("30 of 155")

    field(page, "data.max_rows").fill("20")
    press(page, "Plan")
    expect(plan).to_contain_text("20 of the first 20")
    press(page.locator("[data-path='data.max_rows']"), "Clear Max rows")
    expect(plan).to_contain_text("30 of 155")
    columns = {"prompt": "aa", "completion": "bb"}
    data = {"train": file_id, "columns": columns, "on_bad_row": "skip"}
    assert json.loads(sent_by_curl(page, embedded))["data"] == data


@on_the_api
@pytest.mark.further
def test_no_setting_changes_unseen(api, visit):
    user = api.as_new_user("unseen")
    algorithm = {"name": "grpo", "graders": [{"type": "exact"}]}
    spec = SAMPLE | {"algorithm": algorithm, "lora": {"r": 4}, "training": {"max_steps": 3}}
    job_id = user.submit(spec)
    changed = {"priority": "low", "time_limit_seconds": 60}
    user.http.patch(f"/jobs/{job_id}", json=changed).raise_for_status()
    page = visit(user, f"new?clone={job_id}", refusals=["503"])
    expect(field(page, "resources.time_limit_seconds")).to_be_visible()
    expect(field(page, "training.epochs")).to_have_accessible_description(re.compile("^Ignored"))
    for path, labels in (
        ("algorithm", ["SFT", "GRPO"]),
        ("lora", ["All weights", "A LoRA adapter"]),
    ):
        for label in labels:
            field(page, path).select_option(label=label)
    assert json.loads(sent_by_curl(page, api)) == spec | {"resources": changed}

    press(page, "Files", "link")
    held = []
    page.route("**/v1/files", lambda route: held.append(route))
    expect(page.get_by_role("heading", name="Files")).to_be_visible()
    drop(page, "late.jsonl", b"rows")
    press(page, "Keys", "link")
    expect(page.get_by_role("table", name="Keys")).to_be_visible()
    expect(page.get_by_role("progressbar", name="Upload")).to_be_visible()
    held[0].continue_()
    press(page, "Train on it", "link")
    [stored] = [file for file in user.get("/files")["data"] if file["filename"] == "late.jsonl"]
    assert json.loads(sent_by_curl(page, api)) == {
        "data": {"train": stored["id"]},
        "training": {"epochs": "auto"},
    }


@on_the_api
@pytest.mark.slow
def test_dialogs_offer_a_valid_name_and_name_a_keys_owner(api, visit):
    page = visit(api, "users", refusals=["422"])
    press(page, "Add a user")
    page.get_by_label("Name").fill("Bo Wen")
    press(page, "Add, and make a key")
    press(page, "Set Name to “Bo-Wen”")
    press(page, "Add, and make a key")
    press(page, "Close")
    press(page, "Keys", "link")
    press(page.get_by_role("row", name="Bo-Wen"), "Revoke default")
    expect(page.get_by_role("dialog")).to_contain_text("Revoke Bo-Wen's key “default”?")


@pytest.mark.slow
def test_a_failed_job_offers_its_fix(embedded, visit, spec):
    late = spec(embedded, training={"max_steps": 5000}, resources={"time_limit_seconds": 1})
    flawed = spec(embedded, jsonl(echo_rows(20)) + b"{broken\n")
    late_id, flawed_id = embedded.submit(late), embedded.submit(flawed)
    page = visit(embedded, f"jobs/{flawed_id}")
    press(page, "Set On bad row to “skip” in a clone", "link")
    expect(field(page, "data.on_bad_row").locator("option:checked")).to_have_text("skip")

    page.goto(f"{embedded.url}/#/jobs/{late_id}")
    expect(page.get_by_role("alert")).to_contain_text("Raise the limit, and retry it.")
    press(page, "Raise the limit and retry")
    page.get_by_label("Time limit").fill("3600")
    press(page.get_by_role("dialog"), "Retry")
    press(page, "Cancel")
    press(page, "Cancel the job")
    expect(page.locator(".page-header .dotted")).to_have_text("Cancelled")
    assert embedded.get(f"/jobs/{late_id}")["spec"]["resources"]["time_limit_seconds"] == 3600
