"""Finding, comparing and deleting jobs and files in the dashboard."""

import time

import pytest
from playwright.sync_api import expect

from tests.support.api_requests import SAMPLE
from tests.support.browser import press

on_the_api = pytest.mark.xdist_group("requests")


@on_the_api
def test_jobs_are_found_by_part_of_a_name_and_deleted_together(api, visit):
    user = api.as_new_user("tidier")
    file_id = user.post("/files", files={"file": ("tickets.csv", b"rows")})["id"]
    names = ["Run 50% a", "Run 50% b", "Run 50% c", "Run 50% live", "Run 500"]
    ids = [user.submit(SAMPLE | {"name": name, "data": {"train": file_id}}) for name in names]
    for job_id in ids[:3]:
        user.post(f"/jobs/{job_id}/cancel")
    page = visit(user, "jobs?name=50%25+run", refusals=["409", "404"])
    rows = page.get_by_role("table", name="Jobs").locator("tbody tr")
    expect(rows).to_have_count(4)
    expect(rows.first).to_contain_text("tickets.csv")
    press(page, "Run 50% a", "link")
    press(page, "Delete the job")
    press(page, "Delete")
    expect(rows).to_have_count(3)
    page.get_by_label("All on this page").check()
    press(page, "Delete 3")
    press(page, "Delete")
    expect(page.get_by_role("dialog", name="Deleted 2 of 3")).to_contain_text("Run 50% live: ")
    assert [job["name"] for job in user.get("/jobs")["data"]] == ["Run 500", "Run 50% live"]


@on_the_api
@pytest.mark.slow
def test_an_emptied_page_gives_way_and_times_go_by_the_services_clock(api, visit):
    user = api.as_new_user("page-turner")
    for number in range(27):
        user.post("/files", files={"file": (f"{number}.txt", b"rows")})
    page = visit(user, "files")
    page.clock.set_system_time(time.time() + 7200)
    press(page, "Next")
    rows = page.get_by_role("table", name="Files").locator("tbody tr")
    expect(rows).to_have_count(2)
    for name, left in (("0.txt", 1), ("1.txt", 25)):
        press(page, f"Delete {name}")
        press(page, "Delete")
        expect(rows).to_have_count(left)
    expect(rows.first).not_to_contain_text(" h ")


@pytest.mark.slow
def test_runs_are_ranked_and_a_checkpoint_is_exported(embedded, visit, spec):
    base = spec(embedded, name="run")
    given = [base | {"training": base["training"] | {"learning_rate": lr}} for lr in (1e-6, 4e-3)]
    given.append(base | {"name": "other tokens", "special_tokens": {"additional": ["<new>"]}})
    slow, quick, other = ids = [embedded.submit(each) for each in given]
    for job_id in ids:
        embedded.succeed(job_id)
    page = visit(embedded, f"compare?jobs={slow},{quick}")
    rows = page.get_by_role("table", name="Results").locator("td.main")
    expect(rows).to_have_text(["learning_rate=0.004Best", "learning_rate=0.000001"])
    page.set_viewport_size({"width": 375, "height": 700})
    for part in (page.get_by_role("group", name="Settings"), page.locator(".legend .label").first):
        assert part.evaluate("part => part.scrollWidth <= part.clientWidth")
    page.get_by_label("Add a job").select_option(other)
    expect(page.get_by_text("different tokenizers")).to_be_visible()
    expect(page.get_by_text("Best", exact=True)).to_have_count(0)

    page.goto(f"{embedded.url}/#/jobs/{quick}?tab=checkpoints")
    page.get_by_role("button", name="Export").first.click()
    press(page, "Start the export")
    expect(page.locator("h1")).to_have_text("run, step 4")
    expect(page.get_by_role("button", name="Download merged")).to_be_visible()
    press(page, "Files", "link")
    press(page.get_by_role("row", name=base["data"]["train"]), "Delete data.jsonl")
    expect(page.get_by_role("dialog")).to_contain_text(other)


@on_the_api
@pytest.mark.slow
def test_the_queue_says_when_a_job_will_yield(api, visit):
    user = api.as_new_user("yielder")
    job_id = user.submit(SAMPLE)
    [entry] = [each for each in user.get("/queue", limit=1000)["data"] if each["id"] == job_id]
    entry |= {"status": "running", "devices": 1, "estimated_yield": int(time.time()) + 3590}
    page = visit(user, "keys")
    page.route("**/v1/queue*", lambda route: route.fulfill(json={"data": [entry]}))
    press(page, "Queue", "link")
    expect(page.get_by_role("row", name="yielder")).to_contain_text("yields in about 5")
