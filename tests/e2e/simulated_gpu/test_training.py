"""Whole jobs on one simulated card, with the hub offline."""

import os

import pytest
import torch
from torch.nn.attention import varlen

from tests.support.rig import assert_same_weights, tensors
from tests.support.simulated_cuda import kernels
from tests.support.simulated_cuda.cards import Card, t4
from tests.support.simulated_cuda.process import on_cards
from tests.support.simulated_jobs import warnings
from tests.support.tiny import make_encoder

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.further, pytest.mark.xdist_group("cards")]
RL = {"graders": ["similarity"], "max_new_tokens": 3, "group_size": 2, "update_epochs": 2}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def losses(run):
    return [step["loss"] for step in run.metrics]


def assert_checked_on_the_card(run):
    assert "fast_path" not in warnings(run) and "triton_unavailable" not in warnings(run)
    assert run.report.compared.device == "cuda"
    assert run.report.checks[0].device == "cuda:0" and run.report.checks[0].kl_start > 0


@pytest.mark.parametrize(
    "algorithm",
    [
        "sft",
        "dpo",
        slow("kto"),
        "reward",
        RL | {"name": "grpo", "beta": 0.04},
        slow(RL | {"name": "rloo"}),
        slow(RL | {"name": "ppo"}),
    ],
    ids=lambda algorithm: algorithm if isinstance(algorithm, str) else algorithm["name"],
)
def test_each_algorithm_trains_with_the_gpus_kernels_and_passes_its_check(rig, tiny, algorithm):
    run = rig.run(tiny(), algorithm=algorithm)
    assert_checked_on_the_card(run)
    [card] = rig.cards
    assert run.plan.dtype == "bfloat16" and card.calls["varlen_attn"]
    assert card.calls["triton"] or algorithm == "reward"
    assert 0 < run.metrics[-1]["device_memory_bytes"] <= card.peak_bytes


def test_diffusion_trains_and_passes_its_check(rig):
    model = make_encoder(rig.folder / "encoder", "modernbert", mask=True)
    assert_checked_on_the_card(rig.run(model, algorithm="diffusion"))


@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", {"quantization": "nf4"}),
        ("llama", {"lora": None}),
        slow("llama", {"quantization": "int8"}),
        slow("llama", {"quantization": "nf4", "lora": {"dora": True}, "chat_template": "chatml"}),
        slow("llama", {"training": {"fast_path": False}}),
        slow("mistral", {"export_dtype": "float32"}),
        slow("gemma", {}),
    ],
    ids=str,
)
def test_each_way_to_hold_the_weights_passes_its_check(rig, tiny, family, settings):
    assert_checked_on_the_card(rig.run(tiny(family), **settings))


@pytest.mark.parametrize("family", ["qwen3-moe", slow("gpt-oss-mxfp4")])
def test_qlora_trains_a_mixture_of_experts(rig, published, family):
    run = rig.run(published(family), quantization="nf4")
    assert_checked_on_the_card(run)
    assert run.metrics[-1]["aux_loss"] > 0


def test_a_card_gives_the_losses_of_the_cpu(rig, tiny):
    run = rig.small_job(tiny(), dtype="float32")
    on_cpu = type(run)(run.resumed().task.model_copy(deep=True))
    on_cpu.plan.device.kind = "cpu"
    assert losses(rig.train(run)) == pytest.approx(losses(on_cpu.train()), rel=1e-4)


def test_a_card_without_bfloat16_trains_in_float16_with_a_loss_scale(rig, tiny):
    run = rig.use(t4()).run(tiny(), training={"max_steps": 6})
    assert_checked_on_the_card(run)
    assert {tensor.dtype for tensor in tensors(run.artifact("merged")).values()} == {torch.float16}
    assert (run.weights / "scaler.pt").is_file() and not rig.cards[0].calls["varlen_attn"]


def test_offloading_moves_activations_to_the_host_and_changes_no_weight(rig, tiny):
    runs, moved = [], []
    for offloading in (False, True):
        training = {"activation_checkpointing": True, "activation_offloading": offloading}
        runs.append(rig.use(Card()).train(rig.small_job(tiny(), training=training)))
        moved.append(rig.cards[0].calls["bytes_to_host"])
    assert moved[1] > moved[0]
    assert_same_weights(runs[0].weights, runs[1].weights)


def test_a_resumed_job_ends_with_the_same_weights_and_no_gradient_is_summed_by_atomics(rig, tiny):
    spec = {"lora": {"dropout": 0.1}, "training": {"max_steps": 3}}
    whole = rig.train(rig.small_job(tiny(), **spec))
    assert not [name for name in rig.cards[0].calls if "index_add" in name or "scatter_add" in name]
    stopped = rig.train(rig.small_job(tiny(), **spec), stop_after=2)
    assert stopped.weights is None
    assert_same_weights(rig.train(stopped.resumed()).weights, whole.weights)


def train_with_torch_2_11(run):
    varlen.varlen_attn = kernels.varlen_attn_of_torch_2_11
    return run.train()


def test_the_variable_length_kernel_of_torch_2_11_is_used_too(rig, tiny):
    card = Card()
    old = on_cards([card], train_with_torch_2_11, rig.small_job(tiny()))
    assert card.calls["varlen_attn"] and not warnings(old)
    assert losses(old) == pytest.approx(losses(rig.train(rig.small_job(tiny()))), rel=0.01)


def test_without_a_compiler_the_loss_falls_back_with_a_warning(rig, tiny):
    run = rig.use(Card(has_compiler=False)).train(rig.small_job(tiny()))
    [(kind, message)] = warnings(run).items()
    assert kind == "triton_unavailable" and "C compiler" in message and "gcc" in message
    assert run.weights and not rig.cards[0].calls["triton"]


def train_with_hub_kernels(run):
    os.environ["USE_HUB_KERNELS"] = "YES"
    with pytest.raises(Exception, match="kernels-community"):
        run.train()


def test_kernels_come_from_the_hub_only_if_the_operator_allows_them(rig, tiny):
    """The other cases train with the hub offline, which this one shows to be a real test."""
    on_cards(rig.cards, train_with_hub_kernels, rig.small_job(tiny()))
