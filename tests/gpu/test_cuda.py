"""The CUDA paths, through the real service on the first GPU. `make test-gpu` runs them."""

import pytest
import torch

from tests.support.gpu_jobs import assert_learnt_and_checked, submit
from tests.support.rig import tensors
from tests.support.stack import Stack
from tests.support.tiny import FAMILIES, echo_rows, jsonl, make_model, pair_rows

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.mark.parametrize("settings", [{"quantization": "nf4"}, {"lora": None}], ids=str)
def test_the_report_is_made_on_the_card_and_agrees_with_the_trainer(gpu, tiny, settings):
    training, evaluation = {"keep_best": {}, "eval_every": 4}, {"graders": ["similarity"]}
    job_id = submit(gpu, tiny(), training=training, evaluation=evaluation, **settings)
    best_step = gpu.succeed(job_id)["progress"]["best_step"]
    report = gpu.get(f"/jobs/{job_id}/report")
    assert (report["error"], report["compared"]["device"]) == (None, "cuda")
    in_training = gpu.items(job_id, "metrics")[best_step - 1]["eval_loss"]
    assert report["held_out"]["after"] == pytest.approx(in_training, rel=0.02)
    again = gpu.succeed(gpu.post(f"/jobs/{job_id}/evaluate")["id"])
    assert gpu.get(f"/jobs/{again['id']}/report")["measures"] == report["measures"]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_trains_with_qlora(gpu, tiny, family):
    assert_learnt_and_checked(gpu, submit(gpu, tiny(family), quantization="nf4"))


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "float32"},
        {"dtype": "bfloat16", "training": {"activation_offloading": True}},
        {"dtype": "bfloat16", "training": {"fast_path": False}},
        {"dtype": "bfloat16", "export_dtype": "float32"},
        {"dtype": "float16", "lora": None},
        {"dtype": "float16", "quantization": "nf4"},
        {"dtype": "bfloat16", "quantization": "int8"},
        {
            "dtype": "bfloat16",
            "quantization": "nf4",
            "lora": {"dora": True},
            "chat_template": "chatml",
        },
        {
            "dtype": "bfloat16",
            "training": {"optimizer": "paged_adamw_8bit", "activation_checkpointing": True},
        },
    ],
    ids=str,
)
def test_each_precision_is_honoured(gpu, tiny, settings):
    job = assert_learnt_and_checked(gpu, submit(gpu, tiny(), **settings))
    merged = tensors(gpu.artifact_path(job["id"], "merged"))
    assert {tensor.dtype for tensor in merged.values()} == {
        getattr(torch, settings.get("export_dtype", settings["dtype"]))
    }


def test_a_qlora_child_starts_where_its_parent_ended(gpu, tiny):
    parent = gpu.succeed(submit(gpu, tiny(), quantization="nf4"))["id"]
    child = gpu.succeed(submit(gpu, parent))["id"]
    before, after = (gpu.get(f"/jobs/{job}/report")["held_out"] for job in (parent, child))
    assert after["before"] == pytest.approx(before["after"], abs=1e-3)


def hog(leaving_gib):
    size = torch.cuda.mem_get_info()[0] - int(leaving_gib * 2**30)
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def test_a_job_waits_for_the_memory_that_another_program_holds(gpu, tiny):
    held, job_id = hog(leaving_gib=0.5), submit(gpu, tiny())

    def is_told_why(job):
        return job["queue"] and job["queue"]["reason"]["code"] == "other_programs"

    assert gpu.wait(job_id, is_told_why)["status"] == "queued"
    del held
    torch.cuda.empty_cache()
    gpu.succeed(job_id)


def test_a_job_that_runs_out_of_memory_goes_on_in_smaller_micro_batches(gpu):
    """Another program takes the card's memory just after the job is given the card."""
    wide = make_model(gpu.folder / "wide", hidden_size=512, intermediate_size=16_384)
    data = {"train": gpu.upload(jsonl([{"text": "red cat runs " * 20_000}]))}
    job_id = submit(gpu, wide, data=data, training={"max_steps": 4, "batch_size": 16})
    planned = gpu.wait(job_id, lambda job: job["status"] == "running")["spec"]["training"]
    held = hog(leaving_gib=2)
    gpu.wait(job_id, lambda job: job["status"] == "queued" or job["attempts"] > 1)
    del held
    torch.cuda.empty_cache()
    assert (
        gpu.succeed(job_id)["spec"]["training"]["micro_batch_tokens"]
        < planned["micro_batch_tokens"]
    )
    assert "out_of_memory" in {event["type"] for event in gpu.items(job_id, "events")}


RL = {"graders": ["similarity"], "max_new_tokens": 8, "update_epochs": 2}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "algorithm",
    ["dpo", "kto", "reward", *(RL | {"name": name} for name in ("grpo", "rloo", "ppo"))],
    ids=str,
)
def test_every_algorithm_trains_with_qlora(gpu, tiny, algorithm, dtype):
    data = {"train": gpu.upload(jsonl(pair_rows(100)))}
    spec = {"algorithm": algorithm, "dtype": dtype, "quantization": "nf4", "data": data}
    job_id = gpu.succeed(submit(gpu, tiny(), training={"max_steps": 30}, **spec))["id"]
    first = gpu.items(job_id, "metrics")[0]
    if isinstance(algorithm, dict):
        assert first["kl"] < 1e-3 and first["sampler_gap"] < 0.1
    else:
        assert gpu.get(f"/jobs/{job_id}/report")["verdict"] == "better"


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
@pytest.mark.parametrize("strategy", ["data_parallel", "sharded", "layers"])
def test_two_cards_give_the_losses_of_one(tmp_path, model_root, tiny, strategy, lora):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    with Stack(tmp_path, model_root) as stack:
        stack.file_id = stack.start("serve", devices="0,1").upload(jsonl(echo_rows(100)))
        losses = []
        for resources in ({}, {"devices": 2, "strategy": strategy}):
            job_id = submit(stack, tiny(), dtype="float32", lora=lora, resources=resources)
            assert_learnt_and_checked(stack, job_id)
            losses.append([step["loss"] for step in stack.items(job_id, "metrics")])
    assert losses[1] == pytest.approx(losses[0], rel=1e-2)
