import hashlib
import io
import json
import tarfile
import time
from pathlib import Path

import pytest
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM

from core.spec.job import JobSpec
from tests.support.rig import assert_same_weights
from tests.support.servers import wait_for

ENDLESS = {"max_steps": 10**6}


def test_a_job_reports_its_progress_resolved_spec_and_verdict(service, finished):
    progress, spec = finished["progress"], finished["spec"]
    assert (progress["step"], progress["total_steps"], finished["owner"]) == (6, 6, "admin")
    assert progress["loss"] > 0 and progress["tokens_per_second"] > 0
    assert (spec["dtype"], spec["attention"], spec["exports"]) == (
        "float32",
        "sdpa",
        ["adapter", "merged"],
    )
    assert finished["created_at"] <= finished["started_at"] <= finished["finished_at"]
    assert finished["plan"]["rows"] | {"train": 90, "eval": 10} == finished["plan"]["rows"]
    report = service.get(f"/jobs/{finished['id']}/report")
    assert report["verdict"] == "better"
    assert [(c["artifact"], c["device"]) for c in report["checks"]] == [
        ("adapter", "cpu"),
        ("merged", "cpu"),
    ]


def test_the_resolved_spec_gives_the_same_weights_again(service, finished):
    again = service.succeed(service.submit(finished["spec"] | {"name": None, "metadata": {}}))
    assert JobSpec(**again["spec"]).training == JobSpec(**finished["spec"]).training
    assert_same_weights(*(service.artifact_path(job["id"], "merged") for job in (finished, again)))


def test_metrics_start_at_step_one_and_page(service, finished):
    metrics = service.items(finished["id"], "metrics")
    assert [m["step"] for m in metrics] == [1, 2, 3, 4, 5, 6]
    assert [m["step"] for m in metrics if m["eval_loss"]] == [2, 4, 6]
    for name in ("loss", "learning_rate", "grad_norm", "tokens_per_second", "device_memory_bytes"):
        assert all(m[name] > 0 for m in metrics)
    middle = service.get(f"/jobs/{finished['id']}/metrics", after=2, limit=3)
    assert (middle["object"], middle["data"], middle["has_more"]) == ("list", metrics[2:5], True)


def test_events_page_and_stream_alike(service, spec):
    path = f"/jobs/{service.submit(spec(service))}/events"

    def streamed(**request):
        with service.http.stream("GET", path, **request) as answer:
            assert answer.headers["content-type"].startswith("text/event-stream")
            return [
                json.loads(line[6:]) for line in answer.iter_lines() if line.startswith("data: ")
            ]

    live = streamed(params={"stream": True})
    statuses = [event["data"]["status"] for event in live if event["type"] == "status"]
    assert statuses == ["validating", "queued", "running", "succeeded"]
    assert {"progress", "held_out", "checkpoint"} <= {event["type"] for event in live}
    first = service.get(path, limit=3)
    rest = service.get(path, after=first["data"][-1]["id"])
    assert (first["data"] + rest["data"], first["has_more"], rest["has_more"]) == (
        live,
        True,
        False,
    )
    assert (
        streamed(headers={"Accept": "text/event-stream", "Last-Event-ID": live[2]["id"]})
        == live[3:]
    )


def test_the_log_names_each_stage_and_gives_its_end(service, finished):
    log = service.http.get(f"/jobs/{finished['id']}/logs").text
    assert all(f" {stage} ---" in log for stage in ("plan", "train", "export", "check"))
    end = service.http.get(f"/jobs/{finished['id']}/logs", headers={"Range": "bytes=-10"})
    assert (end.status_code, end.text) == (206, log[-10:])


@pytest.mark.parametrize(
    ("name", "loader"), [("merged", AutoModelForCausalLM), ("adapter", AutoPeftModelForCausalLM)]
)
def test_a_downloaded_artifact_matches_its_listing_and_loads(
    service, finished, tmp_path, name, loader
):
    [listed] = [a for a in service.items(finished["id"], "artifacts") if a["name"] == name]
    whole = service.http.get(f"/jobs/{finished['id']}/artifacts/{name}").content
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        tar.extractall(tmp_path, filter="data")
    sums = {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in (tmp_path / name).iterdir()}
    assert sums == {file["name"]: file["sha256"] for file in listed["files"]}
    assert {"README.md", "chat_template.jinja", "generation_config.json"} <= sums.keys()
    assert_same_weights(tmp_path / name, Path(listed["path"]))
    assert loader.from_pretrained(tmp_path / name).config.model_type == "llama"


def test_downloads_resume_with_range(service, finished):
    path = f"/jobs/{finished['id']}/artifacts/merged"
    for url in (path, f"{path}/model.safetensors"):
        whole = service.http.get(url)
        for header, part in [
            ("0-99", slice(100)),
            ("700-", slice(700, None)),
            ("-600", slice(-600, None)),
        ]:
            asked = {"Range": f"bytes={header}", "If-Range": whole.headers["etag"]}
            answer = service.http.get(url, headers=asked)
            assert (answer.status_code, answer.content) == (206, whole.content[part])
        stale = service.http.get(url, headers={"Range": "bytes=5-", "If-Range": '"other"'})
        assert (stale.status_code, stale.content) == (200, whole.content)
        assert service.http.get(url, headers={"Range": "bytes=999999999-"}).status_code == 416
    for outside in ("..%2F..%2F..%2F..%2Fadmin.key", "%2Fetc%2Fhostname"):
        assert service.http.get(f"{path}/{outside}").status_code == 404


def test_lists_filter_and_page(service, finished, spec):
    def found(**filters):
        return [job["id"] for job in service.get("/jobs", **filters)["data"]]

    other = service.submit(
        spec(service, b"broken{", name="other", metadata={"team": "c", "k": "'"})
    )
    service.wait(other)
    assert found(name="first") == found(**{"metadata[team]": "a&b"}) == [finished["id"]]
    assert found(**{"metadata[team]": "c", "metadata[k]": "'"}) == [other]
    assert found(**{"metadata[team]": "a&b", "metadata[k]": "'"}) == []
    assert found(status="running", name="first") == found(owner="nobody") == []
    assert found(status=["succeeded", "failed"], owner="admin", name="first") == [finished["id"]]
    everything = found(limit=100)
    assert everything[0] == other and found(after=other, limit=1) == everything[1:2]
    assert "Did you mean 'status'" in service.http.get("/jobs?stats=failed").text


@pytest.mark.further
def test_cancel_ends_a_job_in_any_state_and_frees_its_device(service, spec):
    running = service.submit(spec(service, training=ENDLESS))
    assert service.wait_for_step(running, 2)["progress"]["seconds_left"] > 0
    assert service.get("/workers")["data"][0]["devices"][0]["job_id"] == running
    [process] = service.stage_processes()
    queued = service.submit(spec(service))
    assert service.wait(queued, lambda job: job["status"] == "queued")["status"] == "queued"
    assert service.http.delete(f"/jobs/{running}").status_code == 409

    for job_id in (service.submit(spec(service)), queued, running):
        assert service.post(f"/jobs/{job_id}/cancel")["status"] == "cancelled"
    assert service.http.delete(f"/jobs/{running}").json()["deleted"]
    wait_for(lambda: not process.is_running(), "the job's process to end")
    done = service.succeed(service.submit(spec(service)))
    assert service.get(f"/jobs/{queued}")["attempts"] == 0
    assert not (service.home / "jobs" / running).exists()
    assert service.http.post(f"/jobs/{done['id']}/cancel").status_code == 409


@pytest.mark.further
def test_plans_do_not_wait_behind_training_and_a_higher_priority_takes_the_device(service, spec):
    running = service.submit(spec(service, training=ENDLESS))
    service.wait_for_step(running, 1)
    assert service.post("/plans", json=spec(service))["steps"] == 4
    urgent = service.submit(spec(service, resources={"priority": "low"}))
    place = service.wait_for_status(urgent, "queued")["queue"]
    assert (place["position"], place["reason"]["code"]) == (1, "devices_busy")
    assert place["estimated_start"] > time.time() + 1000

    service.patch(f"/jobs/{urgent}", priority="high")
    service.wait_for_status(urgent, "running")
    yielded = service.post(f"/jobs/{running}/cancel")
    assert yielded["progress"]["step"] == service.items(running, "checkpoints")[-1]["step"]
    assert service.events(running, "stopping")[0]["data"] == {"reason": "priority"}
    assert service.succeed(urgent)["spec"]["resources"]["priority"] == "high"


@pytest.mark.further
def test_keep_last_spares_tagged_checkpoints_and_those_that_a_job_needs(service, spec):
    training = ENDLESS | {"checkpoint_every": 25, "keep_checkpoints": 3}
    job_id = service.submit(spec(service, training=training))
    [tagged, *_] = wait_for(lambda: service.items(job_id, "checkpoints"), "a checkpoint")
    path = f"/jobs/{job_id}/checkpoints/{tagged['id']}"
    assert service.http.patch(path, json={"tag": "good"}).json()["tag"] == "good"
    [needed, *_] = wait_for(lambda: service.items(job_id, "checkpoints")[1:], "another")
    merge = service.submit({"model": needed["id"], "algorithm": "merge"})
    service.wait_for_step(job_id, needed["step"] + 101)
    service.post(f"/jobs/{job_id}/cancel")

    steps = [checkpoint["step"] for checkpoint in service.items(job_id, "checkpoints")]
    assert steps == [tagged["step"], needed["step"], steps[-1] - 50, steps[-1] - 25, steps[-1]]
    assert not (
        service.home / "jobs" / job_id / "attempt-1" / f"checkpoint-{steps[-1] - 75}"
    ).exists()
    [files] = [
        a["files"] for a in service.items(job_id, "artifacts") if a["name"] == needed["name"]
    ]
    assert {"optimizer.pt", "scheduler.pt", "rng_state.pth"} <= {file["name"] for file in files}

    service.succeed(merge)
    assert merge in service.http.delete(f"/jobs/{job_id}").json()["error"]["message"]
    for each in (merge, job_id):
        assert service.http.delete(f"/jobs/{each}").status_code == 200
        assert not (service.home / "jobs" / each).exists()


def test_a_job_starts_where_an_earlier_one_ended(embedded, spec):
    def held_out(job):
        return embedded.get(f"/jobs/{job['id']}/report")["held_out"]

    parent = embedded.succeed(
        embedded.submit(spec(embedded, quantization="nf4", exports=["adapter"]))
    )
    same, other = (
        embedded.succeed(embedded.submit(spec(embedded, model=parent["id"], **settings)))
        for settings in ({}, {"lora": {"r": 2}})
    )
    assert same["spec"]["quantization"]["method"] == "nf4"
    for child in (same, other):
        assert held_out(child)["before"] == pytest.approx(held_out(parent)["after"], abs=1e-5)
    config = json.loads(
        (embedded.artifact_path(other["id"], "adapter") / "adapter_config.json").read_text()
    )
    assert config["base_model_name_or_path"] == str(embedded.artifact_path(other["id"], "base"))
