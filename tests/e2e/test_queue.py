"""Turns and controls, with real jobs."""

from pathlib import Path

import pytest

from tests.support.rig import assert_same_weights

LONG = {"max_steps": 250, "checkpoint_every": 10}


@pytest.mark.further
def test_a_job_that_yields_pauses_drains_and_times_out_loses_no_step(apart, spec):
    ada, bo = apart.as_new_user("ada"), apart.as_new_user("bo")
    given = spec(ada, training=LONG, lora={"dropout": 0.1})
    other = bo.submit(spec(bo))
    bo.post(f"/jobs/{other}/pause")
    job_id = ada.submit(given)
    path, [worker] = f"/jobs/{job_id}", apart.get("/workers")["data"]

    def stop(how, status):
        """Lets it do a step first. Returns the step that it stopped at."""
        ada.wait_for_step(job_id, ada.get(path)["progress"]["step"] + 1)
        how()
        step = ada.wait_for_status(job_id, status)["progress"]["step"]
        assert ada.items(job_id, "checkpoints")[-1]["step"] == step
        return step

    steps = [stop(lambda: bo.post(f"/jobs/{other}/resume"), "queued")]
    bo.succeed(other)
    steps.append(stop(lambda: apart.post(f"/workers/{worker['id']}/drain?now=true"), "queued"))
    [entry] = bo.get("/queue")["data"]
    assert (entry["owner"], entry["position"], entry["reason"]["code"]) == ("ada", 1, "draining")
    apart.post(f"/workers/{worker['id']}/resume")
    steps.append(stop(lambda: ada.patch(path, time_limit_seconds=1), "failed"))
    ada.patch(path, time_limit_seconds=None)
    ada.post(f"{path}/retry")
    stop(lambda: ada.post(f"{path}/pause"), "paused")
    *_, sound, damaged = ada.items(job_id, "checkpoints")
    (ada.artifact_path(job_id, damaged["name"]) / "optimizer.pt").write_bytes(b"torn")
    ada.post(f"{path}/resume")

    ada.succeed(job_id)
    reasons = [event["data"]["reason"] for event in ada.events(job_id, "stopping")]
    assert reasons == ["time_slice", "drain", "time_limit", "pause"]
    assert [e["data"]["step"] for e in ada.events(job_id, "resumed")] == [*steps, sound["step"]]
    assert damaged["name"] in ada.events(job_id, "checkpoint_damaged")[0]["message"]
    straight = ada.succeed(ada.submit(given))
    assert_same_weights(*(ada.artifact_path(job, "adapter") for job in (job_id, straight["id"])))

    used, jobs = ada.get("/users/me")["usage"], ada.get("/jobs")["data"]
    assert used["device_hours"] * 3600 == pytest.approx(sum(job["device_seconds"] for job in jobs))
    assert straight["stored_bytes"] == sum(
        a["bytes"] for a in ada.items(straight["id"], "artifacts")
    )
    last = ada.items(straight["id"], "checkpoints")[-1]
    assert ada.http.delete(f"/jobs/{straight['id']}/checkpoints/{last['id']}").json()["deleted"]
    assert ada.get("/users/me")["usage"]["stored_bytes"] == used["stored_bytes"] - last["bytes"]
    assert not Path(last["path"]).exists()


def test_a_chain_is_submitted_whole_and_a_mistake_in_it_is_named_at_once(embedded, spec):
    parent = embedded.submit(spec(embedded))
    embedded.post(f"/jobs/{parent}/pause")
    algorithm = {"name": "grpo", "graders": ["similarity"], "group_size": 2, "max_new_tokens": 4}
    given = spec(embedded, model=parent, algorithm=algorithm, training={"max_steps": 2})
    child = embedded.submit(given)
    mistaken = embedded.http.post("/plans", json=given | {"lora": {"targets": ["q_prj"]}})
    assert mistaken.json()["error"]["code"] == "unmatched_module"
    assert embedded.wait_for_status(child, "waiting")["queue"]["reason"]["code"] == "dependency"
    assert embedded.http.delete(f"/files/{given['data']['train']}").status_code == 409

    embedded.post(f"/jobs/{parent}/resume")
    job = embedded.succeed(child)
    assert job["lineage"]["ancestors"] == [parent] and job["progress"]["reward"] is not None
    assert job["plan"]["start"]["adapter"]["name"] == str(embedded.artifact_path(parent, "adapter"))
    assert not list(embedded.home.glob(f"jobs/{child}/plan-*"))
    first = embedded.get(f"/jobs/{child}/samples", limit=1)
    rest = embedded.get(f"/jobs/{child}/samples", after=first["data"][0]["id"])
    assert (
        first["has_more"]
        and first["data"] + rest["data"] == embedded.get(f"/jobs/{child}/samples")["data"]
    )
    sample = first["data"][0]
    assert (sample["step"], list(sample["scores"])) == (1, ["similarity"])


def test_graders_are_tried_on_a_sample_answer(embedded):
    trial = {"graders": ["exact"], "completion": "<think>7</think>42", "reference": "42"}
    answer = embedded.post("/graders/try", json=trial)
    assert answer == {"reward": 1, "scores": {"exact": 1}, "answer": "42"}
    for columns in (b'{"a": NaN}', b'{"a": "\\ud800"}'):
        body = (
            b'{"graders": ["exact"], "completion": "a", "reference": "a", "columns": %s}' % columns
        )
        refused = embedded.http.post(
            "/graders/try", content=body, headers={"Content-Type": "application/json"}
        )
        assert refused.status_code == 422
