import pytest

from tests.support.servers import wait_for
from tests.support.tiny import echo_rows, jsonl


def report_of(stack, job_id):
    stack.succeed(job_id)
    return stack.get(f"/jobs/{job_id}/report")


def test_the_best_checkpoint_is_kept_exported_and_started_from(embedded, spec):
    # No later measure can gain this much, so the first stays the best.
    rule = {"patience": 2, "min_delta": 100.0}
    training = {"max_steps": 50, "eval_every": 2, "keep_best": rule, "keep_checkpoints": 1}
    given = spec(embedded, training=training | {"checkpoint_every": 1}, exports=["merged"])
    job_id = embedded.submit(given | {"evaluation": {"graders": ["similarity"]}})
    again = embedded.wait(job_id, lambda job: job["plan"]) and embedded.post(
        f"/jobs/{job_id}/evaluate"
    )
    report, progress = report_of(embedded, job_id), embedded.get(f"/jobs/{job_id}")["progress"]
    assert (progress["best_step"], progress["step"], progress["total_steps"]) == (2, 6, 6)
    kept = embedded.items(job_id, "checkpoints")
    assert [(c["step"], c["is_best"]) for c in kept] == [(2, True), (6, False)]
    assert embedded.events(job_id, "stopped_early") and report["decided_by"] == "grade"

    repeated = report_of(embedded, again["id"])
    assert (repeated["measures"], repeated["answers"]) == (report["measures"], report["answers"])
    assert repeated["held_out"] == pytest.approx(report["held_out"], abs=1e-5)
    assert embedded.items(again["id"], "artifacts") == []
    for answer, words in [
        (embedded.http.post("/jobs", json=given | {"model": again["id"]}), "makes no model"),
        (embedded.http.post(f"/jobs/{again['id']}/evaluate"), "Only a planned job that trains"),
        (
            embedded.http.post(f"/jobs/{job_id}/evaluate", json={"checkpoint": "ckpt-x"}),
            "no such checkpoint",
        ),
    ]:
        assert answer.is_client_error and words in answer.json()["error"]["message"]


def test_the_report_says_that_the_labels_are_wrong_and_what_to_try(embedded, spec):
    rows = [row | {"completion": "blue bird"} for row in echo_rows(40)]
    given = spec(embedded, training={"max_steps": 8, "eval_every": 2, "learning_rate": 1e-4})
    given |= {"data": {"train": embedded.upload(jsonl(rows))}, "evaluation": {}}
    report = report_of(embedded, embedded.submit(given))
    assert report["completion_kind"] == "labels" and "only 0 of" in report["caveat"]
    [advice] = report["next_steps"]
    assert ("training.max_steps", 16) in [(fix["field"], fix["value"]) for fix in advice["fixes"]]


def test_a_checkpoint_is_compared_with_its_job_on_any_file(service, finished):
    rows = service.upload(jsonl(echo_rows(12, seed=5)))
    checkpoint = service.items(finished["id"], "checkpoints")[0]["id"]
    algorithm = {"name": "evaluate", "baseline": checkpoint}
    job_id = service.submit(
        {"model": finished["id"], "algorithm": algorithm, "data": {"eval": rows}}
    )
    report = report_of(service, job_id)
    assert report["compared"] == {"before": checkpoint, "after": finished["id"], "device": "cpu"}
    assert (report["verdict"], report["held_out"]["rows"], report["checks"]) == ("better", 12, [])
    assert (
        service.http.delete(f"/jobs/{finished['id']}/checkpoints/{checkpoint}").status_code == 409
    )
    assert service.http.delete(f"/jobs/{job_id}").is_success


@pytest.mark.further
def test_an_evaluation_that_crashes_costs_no_weights_and_is_run_again(embedded, spec):
    job_id = embedded.submit(spec(embedded, evaluation={"answers": 10, "max_new_tokens": 2000}))

    def tries():
        begun = embedded.events(job_id, "evaluating")
        return sum(f"{job_id}, step 4" in event["message"] for event in begun)

    for count in (1, 2, 3):
        wait_for(lambda count=count: tries() == count, "the evaluation to start")
        max(embedded.stage_processes(), key=lambda process: process.create_time()).kill()
    report = report_of(embedded, job_id)
    assert (report["verdict"], report["error"]["code"]) == ("not_shown", "process_crashed")
    assert [check["conclusive"] for check in report["checks"]] == [True, True]
    assert "SIGKILL" in (embedded.artifact_path(job_id, "merged") / "README.md").read_text()
    assert embedded.events(job_id, "evaluation_failed")[0]["level"] == "warn"

    again = embedded.post(f"/jobs/{job_id}/evaluate", json={"evaluation": {"answers": 0}})
    assert report_of(embedded, again["id"])["verdict"] == "better"


@pytest.mark.slow
def test_an_evaluation_keeps_its_time_limit(embedded, tiny):
    spec = {
        "model": str(tiny()),
        "algorithm": "evaluate",
        "data": {"eval": embedded.upload(jsonl(echo_rows(100) * 20))},
        "evaluation": {"answers": 2000, "max_new_tokens": 2000},
        "resources": {"time_limit_seconds": 1},
    }
    job = embedded.wait(embedded.submit(spec))
    assert job["error"]["code"] == "time_limit"
    assert embedded.http.post(f"/jobs/{job['id']}/retry").status_code == 409
