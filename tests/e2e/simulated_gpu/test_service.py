"""The real service on simulated cards: its worker, retries, chat, doctor and corrected plans."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from tests.support.simulated_cuda.cards import GIB, Card
from tests.support.simulated_cuda.service import Box
from tests.support.stack import TUNERY, Stack
from tests.support.tiny import echo_rows, jsonl

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.xdist_group("simulated_service")]
FIRST, SECOND = Card(), Card(uuid="GPU-1")
TOO_OLD = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture(scope="module")
def started(tmp_path_factory, model_root):
    folder = tmp_path_factory.mktemp("simulated")
    box = Box(folder, FIRST)
    with Stack(folder, model_root, **box.environment) as stack:
        stack.box, stack.file_id = (
            box,
            stack.start("serve", devices=None).upload(jsonl(echo_rows())),
        )
        yield stack


@pytest.fixture
def service(started):
    yield started
    started.box.fit(FIRST)


def job_spec(service, model, **training):
    return {
        "model": str(model),
        "data": {"train": service.file_id, "eval_fraction": 0},
        "training": {"max_steps": 1, "batch_size": 16, "learning_rate": 4e-3} | training,
        "evaluation": {"general_text": False},
        "exports": ["adapter"],
    }


@pytest.fixture(scope="module")
def finished(started, tiny):
    return started.succeed(started.submit(job_spec(started, tiny())))


@pytest.mark.further
def test_a_job_runs_and_is_checked_on_the_card(service, finished):
    [check] = service.get(f"/jobs/{finished['id']}/report")["checks"]
    assert (finished["spec"]["dtype"], check["device"]) == ("bfloat16", "cuda:0")


@pytest.mark.further
def test_chat_answers_on_the_card(service, finished):
    asked = {"messages": [{"role": "user", "content": "Say red cat."}], "max_tokens": 4}
    answer = service.post("/chat/completions", json=asked | {"model": finished["id"]})
    assert answer["system_fingerprint"] == "cuda-bfloat16" and answer["usage"]["completion_tokens"]


@pytest.mark.further
def test_a_job_that_runs_out_of_memory_goes_on_in_smaller_micro_batches(service, finished, tiny):
    [whole] = service.items(finished["id"], "metrics")
    service.box.fit(replace(FIRST, free_bytes=int(0.85 * whole["device_memory_bytes"])))
    job = service.succeed(service.submit(job_spec(service, tiny())))
    assert service.events(job["id"], "out_of_memory") and job["attempts"] > 1
    budgets = [each["spec"]["training"]["micro_batch_tokens"] for each in (job, finished)]
    [step] = service.items(job["id"], "metrics")
    assert budgets[0] < budgets[1] and step["loss"] == pytest.approx(whole["loss"], rel=0.01)


@pytest.mark.further
def test_a_job_that_took_more_than_its_estimate_raises_later_estimates(service, tiny):
    service.box.fit(replace(FIRST, context_bytes=2 * GIB))
    job = service.succeed(service.submit(job_spec(service, tiny())))
    peak = max(event["data"]["peak_memory_bytes"] for event in service.events(job["id"], "stage"))
    plan = service.post("/plans", json=job_spec(service, tiny()))
    estimate = job["plan"]["device"]["uncorrected_memory_bytes"]
    assert plan["device"]["uncorrected_memory_bytes"] == estimate < 2 * GIB < peak
    assert peak < plan["memory_bytes"] == plan["device"]["memory_bytes"] < 1.05 * peak


@pytest.mark.slow
def test_a_worker_whose_torch_cannot_use_its_card_ends_with_the_command_to_run(tmp_path):
    box = Box(tmp_path, Card(capability=(7, 0), torch_error=TOO_OLD))
    environment = Stack(tmp_path, **box.environment).environment
    done = subprocess.run([*TUNERY, "worker"], env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and TOO_OLD in done.stderr
    assert "+cu126 --index-url" in done.stderr
    with closing(sqlite3.connect(tmp_path / "home" / "tunery.db")) as database:
        assert database.execute("SELECT id FROM workers").fetchall() == []  # so it took no job


@pytest.mark.slow
def test_the_doctor_trains_on_each_card_and_warns_of_a_missing_compiler(tmp_path):
    box = Box(tmp_path, FIRST, replace(SECOND, name="Bare", has_compiler=False))
    environment = Stack(tmp_path, **box.environment).environment
    command = [sys.executable, "-P", "-m", "worker.doctor"]
    checks = json.loads(subprocess.check_output(command, env=environment))["checks"]
    _, *cards, warning = [check for check in checks if check["name"] == "gpus"]
    assert [(card["status"], "trains" in card["detail"]) for card in cards] == [("ok", True)] * 2
    assert warning["status"] == "warn" and "On Bare: Triton" in warning["detail"]
