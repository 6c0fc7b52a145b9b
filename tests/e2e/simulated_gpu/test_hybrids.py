"""Hybrid models on simulated cards, with flash-linear-attention's kernels and without them."""

import pytest
import torch

from tests.support.exactness import assert_exact, load
from tests.support.hybrid_exactness import SETTINGS
from tests.support.hybrids import lengthen_memory, shaped_batch
from tests.support.simulated_cuda import fla
from tests.support.simulated_cuda.cards import Card
from tests.support.simulated_cuda.process import on_cards
from tests.support.simulated_jobs import warnings

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.further, pytest.mark.xdist_group("cards")]


def compare_paths(folder, has_fla):
    if has_fla:
        fla.install()
    model = lengthen_memory(load(folder, dtype=torch.float32, **SETTINGS["checkpointing"]))
    batch = {name: tensor.cuda() for name, tensor in shaped_batch("dpo").items()}
    assert_exact(model.cuda(), batch)


@pytest.mark.parametrize(
    "family, has_fla", [("qwen3.5", True), ("qwen3.5", False), ("nemotron3", False)]
)
def test_the_fast_path_is_exact_on_a_card(published, family, has_fla):
    card = Card()
    on_cards([card], compare_paths, published(family), has_fla)
    assert bool(card.calls["fla_packed"]) == has_fla


def train(run, has_fla):
    if has_fla:
        fla.install()
    return run.train()


@pytest.mark.parametrize(
    "has_fla, has_compiler, words",
    [(True, True, None), (False, True, "make install"), (True, False, "C compiler")],
    ids=["with", "without", "broken"],
)
def test_a_job_warns_when_it_runs_without_the_kernels(rig, published, has_fla, has_compiler, words):
    card = Card(has_compiler=has_compiler)
    job = rig.use(card).small_job(published("qwen3.5"), algorithm="dpo", training={"max_steps": 1})
    said = warnings(on_cards([card], train, job, has_fla))
    assert job.plan.spec.training.fast_path and "fast_path" not in said
    assert bool(card.calls["fla_packed"]) == (words is None)
    warning = said.get("linear_attention_unavailable")
    assert words in warning if words else warning is None


def test_a_quantised_hybrid_model_trains_on_two_cards(rig, published):
    rig.use(Card(), Card(uuid="GPU-1"))
    spec = {"quantization": "nf4", "resources": {"devices": 2, "strategy": "layers"}}
    run = rig.run(published("qwen3.5"), algorithm="dpo", **spec)
    assert run.plan.spec.training.fast_path and "fast_path" not in warnings(run)
