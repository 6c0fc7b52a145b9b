"""Chat on the first GPU, alone and beside a job."""

import pynvml
import pytest

from tests.support.chat_api import chat, said
from tests.support.serving import by_transformers

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def submit(stack, model, steps=12, **fields):
    training = {"max_steps": steps, "learning_rate": 4e-3}
    return stack.submit(
        {"model": str(model), "data": {"train": stack.file_id}, "training": training} | fields
    )


def test_greedy_chat_on_the_card_equals_transformers_on_the_merge(gpu, tiny):
    job_id = gpu.succeed(submit(gpu, tiny(), dtype="float32"))["id"]
    answer = chat(gpu, job_id)
    assert answer.system_fingerprint == "cuda-float32"
    assert said(answer) == by_transformers(gpu.artifact_path(job_id, "merged"))


@pytest.mark.parametrize("method", ["nf4", "int8"])
def test_a_quantised_base_takes_one_adapter_after_another(gpu, tiny, method):
    jobs = [gpu.succeed(submit(gpu, tiny(), n, quantization=method))["id"] for n in (2, 12)]
    first, second, again = (chat(gpu, job_id) for job_id in (*jobs, jobs[0]))
    assert said(first) == said(again) != said(second)
    assert first.system_fingerprint.startswith("cuda") and method in first.system_fingerprint


def test_chat_stays_within_what_is_set_aside_beside_a_running_job(gpu, tiny):
    job_id = gpu.wait_for_step(submit(gpu, tiny(), 10**6), 1)["id"]
    assert chat(gpu, tiny(), max_completion_tokens=1000, n=8).system_fingerprint.startswith("cuda")
    [worker] = gpu.get("/workers")["data"]
    [process], [card] = gpu.chat_processes(), worker["devices"]
    pynvml.nvmlInit()
    on_card = pynvml.nvmlDeviceGetComputeRunningProcesses(
        pynvml.nvmlDeviceGetHandleByUUID(card["id"])
    )
    [used] = [each.usedGpuMemory for each in on_card if each.pid == process.pid]
    assert worker["chat"]["device"] == card["id"] and used <= worker["chat"]["memory_bytes"]
    assert gpu.post(f"/jobs/{job_id}/cancel")["status"] == "cancelled"
