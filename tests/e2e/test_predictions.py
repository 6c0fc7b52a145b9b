"""Predictions through the service: a pause and a kill, the command line, and the dashboard."""

import csv
import json

import pytest
from playwright.sync_api import expect

from tests.api.dashboard.test_form import browser, submitted, visit  # noqa: F401
from tests.support.browser import MARKUP, drop, press
from tests.support.tiny import WORDS, jsonl
from tests.tunery.test_commands import on_sqlite, tunery  # noqa: F401

pytestmark = [pytest.mark.further, on_sqlite]


def rows_of(service, job_id):
    answer = service.http.get(f"/jobs/{job_id}/artifacts/predictions/predictions.jsonl")
    return [json.loads(line) for line in answer.content.splitlines()]


def test_a_job_that_is_paused_and_killed_answers_as_a_calm_one(service, tiny):
    rows = [{"id": n, "prompt": f"Say {WORDS[n % 10]}" + " red" * (n % 7)} for n in range(2000)]
    spec = {
        "model": str(tiny()),
        "algorithm": "predict",
        "data": {"eval": service.upload(jsonl(rows))},
        "evaluation": {"max_new_tokens": 24, "temperature": 1},
    }
    job_id = service.submit(spec)
    service.wait_for_step(job_id, 1)
    service.post(f"/jobs/{job_id}/pause")
    saved = service.wait_for_status(job_id, "paused")["progress"]["step"]
    service.wait_until_idle()
    service.post(f"/jobs/{job_id}/resume")
    progress = service.wait_for_step(job_id, saved + 200)["progress"]
    assert (progress["stage"], progress["total_steps"]) == ("predicting", 2000)
    for process in service.stage_processes():
        process.kill()

    assert service.succeed(job_id)["attempts"] == 3
    first, second = (event["data"]["step"] for event in service.events(job_id, "resumed"))
    assert saved <= first and progress["step"] <= second
    calm = service.succeed(service.submit(spec))
    assert rows_of(service, job_id) == rows_of(service, calm["id"])
    assert [row["id"] for row in rows_of(service, job_id)] == list(range(2000))
    assert not (service.home / "jobs" / job_id / "completions").exists()


def test_from_a_trained_job_to_its_wrong_rows_and_a_student(
    service,
    spec,
    tiny,
    tunery,  # noqa: F811
    visit,  # noqa: F811
    tmp_path,
):
    given = spec(service, jsonl({"body": word, "kind": "red"} for word in WORDS * 4))
    given["data"] |= {"columns": {"completion": "kind"}, "prompt_template": "Say {body}."}
    given["training"] |= {"max_steps": 40, "learning_rate": 2e-2}
    trained = service.succeed(service.submit(given))["id"]

    # The model has learnt to say "red", which is wrong in every other row.
    labelled = [{"body": WORDS[n % 10], "kind": ["red", MARKUP][n % 2]} for n in range(50)]
    page = visit(service, f"jobs/{trained}")
    press(page, "Predict", role="link")
    drop(page, "labelled.jsonl", jsonl(labelled))
    expect(page.locator(".preview").first).to_contain_text("Say red.")
    assert submitted(page, service)["algorithm"] == {"name": "predict"}
    job_id = service.succeed(page.url.split("/")[-1])["id"]
    confusion = page.get_by_role("table", name="Confusions").get_by_role("cell")
    expect(confusion).to_have_text([MARKUP, "red", "25"])
    listed = page.get_by_role("table", name="Rows").locator("tbody tr")
    expect(listed).to_have_count(20)
    press(page, "Next")
    expect(listed.locator("td:first-child")).to_have_text(["42", "44", "46", "48", "50"])
    with page.expect_download() as download:
        press(page, "CSV")
    with download.value.path().open(encoding="utf-8-sig", newline="") as file:
        assert [row["kind"] for row in csv.DictReader(file)] == ["red", f"'{MARKUP}"] * 25
    press(page, "Train on these", role="link")
    expect(page.locator('[data-path="data.train.predictions"] input')).to_have_value(job_id)

    assert "25 of 50 (50.0%) are right" in tunery("report", job_id).out
    assert service.http.get(f"/jobs/{job_id}/predictions?after=1-3").status_code == 422
    for path in ("/fine_tuning/jobs", f"/jobs/{job_id}/curves", "/queue", "/models"):
        service.get(path)
    stranger = service.as_new_user("stranger-to-predictions")
    student = {"model": str(tiny()), "data": {"train": {"predictions": job_id}}}
    assert stranger.http.post("/jobs", json=student).status_code in (404, 422)
    assert stranger.http.get(f"/jobs/{job_id}/predictions").status_code == 404
    plan = tunery("plan", tiny(), f"predictions:{job_id}", "--json").last
    assert [span["text"] for span in plan["preview"][1]["spans"]][1] == "red<|end|>"

    (tmp_path / "new.csv").write_text("body\ncat\ndog\n")
    tunery("predict", trained, "new.csv", "-o", "out.jsonl")
    saved = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [(row["body"], row["answer"]) for row in saved] == [("cat", "red"), ("dog", "red")]
    (tmp_path / "labelled.jsonl").write_bytes(jsonl(labelled))
    judged = tunery("evaluate", trained, "labelled.jsonl", "--grader", "exact", "--json").last
    assert judged["report"]["measures"]["grade"]["after"] == 0.5
