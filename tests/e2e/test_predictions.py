"""Predictions through the service: a pause and a kill, the command line, and the dashboard."""

import csv
import json
import subprocess

import pytest
from playwright.sync_api import expect

from tests.support.browser import MARKUP, drop, press
from tests.support.dashboard import browser, submitted, visit  # noqa: F401
from tests.support.stack import TUNERY
from tests.support.tiny import WORDS, jsonl

pytestmark = pytest.mark.further


def tunery(stack, *arguments):
    """Runs a command in the service's folder, and returns what it prints."""
    done = subprocess.run(
        [*TUNERY, *map(str, arguments)],
        env=stack.environment,
        cwd=stack.folder,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, (done.stdout, done.stderr)
    return done.stdout


def rows_of(stack, job_id):
    answer = stack.http.get(f"/jobs/{job_id}/artifacts/predictions/predictions.jsonl")
    return [json.loads(line) for line in answer.content.splitlines()]


def test_a_job_that_is_paused_and_killed_answers_as_a_calm_one(embedded, tiny):
    rows = [{"id": n, "prompt": f"Say {WORDS[n % 10]}" + " red" * (n % 7)} for n in range(2000)]
    spec = {
        "model": str(tiny()),
        "algorithm": "predict",
        "data": {"eval": embedded.upload(jsonl(rows))},
        "evaluation": {"max_new_tokens": 24, "temperature": 1},
    }
    job_id = embedded.submit(spec)
    embedded.wait_for_step(job_id, 1)
    embedded.post(f"/jobs/{job_id}/pause")
    saved = embedded.wait_for_status(job_id, "paused")["progress"]["step"]
    embedded.wait_until_idle()
    embedded.post(f"/jobs/{job_id}/resume")
    progress = embedded.wait_for_step(job_id, saved + 200)["progress"]
    assert (progress["stage"], progress["total_steps"]) == ("predicting", 2000)
    for process in embedded.stage_processes():
        process.kill()

    assert embedded.succeed(job_id)["attempts"] == 3
    first, second = (event["data"]["step"] for event in embedded.events(job_id, "resumed"))
    assert saved <= first and progress["step"] <= second
    calm = embedded.succeed(embedded.submit(spec))
    assert rows_of(embedded, job_id) == rows_of(embedded, calm["id"])
    assert [row["id"] for row in rows_of(embedded, job_id)] == list(range(2000))
    assert not (embedded.home / "jobs" / job_id / "completions").exists()


def test_from_a_trained_job_to_its_wrong_rows_and_a_student(
    embedded,
    spec,
    tiny,
    visit,  # noqa: F811
):
    given = spec(embedded, jsonl({"body": word, "kind": "red"} for word in WORDS * 4))
    given["data"] |= {"columns": {"completion": "kind"}, "prompt_template": "Say {body}."}
    given["training"] |= {"max_steps": 40, "learning_rate": 2e-2}
    trained = embedded.succeed(embedded.submit(given))["id"]

    # The model has learnt to say "red", which is wrong in every other row.
    labelled = [{"body": WORDS[n % 10], "kind": ["red", MARKUP][n % 2]} for n in range(50)]
    page = visit(embedded, f"jobs/{trained}")
    press(page, "Predict", role="link")
    drop(page, "labelled.jsonl", jsonl(labelled))
    expect(page.locator(".preview").first).to_contain_text("Say red.")
    assert submitted(page, embedded)["algorithm"] == {"name": "predict"}
    job_id = embedded.succeed(page.url.split("/")[-1])["id"]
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

    assert "25 of 50 (50.0%) are right" in tunery(embedded, "report", job_id)
    assert embedded.http.get(f"/jobs/{job_id}/predictions?after=1-3").status_code == 422
    for path in ("/fine_tuning/jobs", f"/jobs/{job_id}/curves", "/queue", "/models"):
        embedded.get(path)
    stranger = embedded.as_new_user("stranger-to-predictions")
    student = {"model": str(tiny()), "data": {"train": {"predictions": job_id}}}
    assert stranger.http.post("/jobs", json=student).status_code in (404, 422)
    assert stranger.http.get(f"/jobs/{job_id}/predictions").status_code == 404
    plan = json.loads(tunery(embedded, "plan", tiny(), f"predictions:{job_id}", "--json"))
    assert plan["preview"][1]["spans"][1] == {"text": "red<|end|>", "trained": True, "image": None}

    (embedded.folder / "new.csv").write_text("body\ncat\ndog\n")
    tunery(embedded, "predict", trained, "new.csv", "-o", "out.jsonl")
    saved = map(json.loads, (embedded.folder / "out.jsonl").read_text().splitlines())
    assert [(row["body"], row["answer"]) for row in saved] == [("cat", "red"), ("dog", "red")]
    (embedded.folder / "labelled.jsonl").write_bytes(jsonl(labelled))
    judged = tunery(embedded, "evaluate", trained, "labelled.jsonl", "--grader", "exact", "--json")
    assert json.loads(judged.splitlines()[-1])["report"]["measures"]["grade"]["after"] == 0.5

    with embedded.client() as client:
        merged = client.wait(client.submit({"model": trained, "algorithm": "merge"}))
        again = client.wait(client.predict(merged, embedded.folder / "new.csv"))
        assert again.spec["data"]["prompt_template"] == "Say {body}."
        table = client.download_predictions(again, embedded.folder / "out.csv").read_text()
        assert table.splitlines()[1].startswith('"cat","red",')
        assert [row.number for row in client.predictions(job_id, wrong=True)] == [*range(2, 51, 2)]
