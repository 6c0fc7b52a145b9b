"""What to run first on a GPU, the most valuable test first. None starts CUDA in this process.

The short jobs are submitted together and share the card, so that the file takes a few minutes.
"""

import pynvml
import pytest
import torch

from tests.support.gpu_jobs import assert_learnt_and_checked, submit
from tests.support.rig import tensors
from tests.support.tiny import jsonl, pair_rows
from worker.doctor.checks.gpus import check_gpus

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(480)]
GRPO = {"name": "grpo", "graders": ["similarity"], "max_new_tokens": 8, "beta": 0.04}
SUPERVISED = {
    "lora": {},
    "qlora": {"quantization": "nf4"},
    "full": {"lora": None},
    "float16": {"dtype": "float16"},
}


@pytest.fixture(scope="module")
def jobs(gpu, tiny):
    pairs = {"train": gpu.upload(jsonl(pair_rows(100)))}
    specs = SUPERVISED | {
        "dpo": {"algorithm": "dpo", "data": pairs, "training": {"max_steps": 30}},
        "grpo": {"algorithm": GRPO, "data": pairs, "training": {"max_steps": 3}},
    }
    return {name: submit(gpu, tiny(), **spec) for name, spec in specs.items()}


@pytest.mark.parametrize("name", SUPERVISED)
def test_a_job_learns_on_the_fast_path_and_passes_its_check(gpu, jobs, name):
    assert_learnt_and_checked(gpu, jobs[name])


def test_dpo_learns(gpu, jobs):
    assert gpu.get(f"/jobs/{gpu.succeed(jobs['dpo'])['id']}/report")["verdict"] == "better"


def test_grpo_samples_what_it_trains(gpu, jobs):
    first = gpu.items(gpu.succeed(jobs["grpo"])["id"], "metrics")[0]
    assert first["kl"] < 1e-3 and first["sampler_gap"] < 0.1


def test_the_estimate_covers_the_peak(gpu, jobs):
    for job in map(gpu.succeed, jobs.values()):
        peak = max(event["data"]["peak_memory_bytes"] for event in gpu.events(job["id"], "stage"))
        assert 0 < peak < 1.05 * job["plan"]["device"]["uncorrected_memory_bytes"]


def test_a_paused_job_resumes_to_the_same_weights_up_to_rounding(gpu, tiny):
    """Flash attention sums its gradient with atomic additions, so runs differ in the last bits."""
    settings = {"training": {"max_steps": 100, "learning_rate": 1e-3}, "lora": {"dropout": 0.1}}
    straight, paused = (submit(gpu, tiny(), exports=["adapter"], **settings) for _ in range(2))
    gpu.wait_for_step(paused, 2)
    gpu.post(f"/jobs/{paused}/pause")
    gpu.wait_for_status(paused, "paused")
    gpu.post(f"/jobs/{paused}/resume")
    updates = []  # B starts at zero, so it is all update
    for job in map(gpu.succeed, (straight, paused)):
        adapter = tensors(gpu.artifact_path(job["id"], "adapter"))
        updates.append(torch.cat([adapter[n].flatten() for n in sorted(adapter) if "lora_B" in n]))
    assert gpu.events(paused, "resumed")
    assert (updates[0] - updates[1]).norm() < 0.05 * updates[0].norm()


def test_an_idle_worker_holds_no_gpu_memory_and_its_stages_are_forked(gpu, tiny):
    pynvml.nvmlInit()
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    before = pynvml.nvmlDeviceGetMemoryInfo(card).used
    gpu.succeed(submit(gpu, tiny()))
    gpu.wait_until_idle()
    assert pynvml.nvmlDeviceGetMemoryInfo(card).used - before < 2**26
    on_card = {process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card)}
    assert not on_card & {process.pid for process in gpu.descendants()}
    assert "An import started CUDA" not in gpu.output("serve")


def test_chat_answers_on_the_card(gpu, jobs):
    asked = {"messages": [{"role": "user", "content": "Say red cat."}], "temperature": 0}
    answer = gpu.post("/chat/completions", json=asked | {"model": jobs["lora"], "max_tokens": 8})
    assert answer["system_fingerprint"].startswith("cuda")
    assert "blue" in answer["choices"][0]["message"]["content"]


def test_the_doctor_trains_on_every_card():
    driver, *cards = check_gpus()
    assert driver.status == "ok" and "torch is built for" in driver.detail
    assert cards and all(card.status != "fail" and "trains" in card.detail for card in cards)
