"""Whole jobs on hybrid models: the path that they take, and the probe that guards it."""

import dataclasses

import pytest
import torch

from core.engine.recurrent import convolution, segments
from core.protocol.tasks import Note
from tests.support.ranks import train_on_ranks
from tests.support.rig import assert_same_weights, further
from tests.support.tiny import pair_rows

SGD = {"optimizer": "sgd", "learning_rate": 0.05, "max_steps": 2}
GRPO = {"name": "grpo", "group_size": 4, "max_new_tokens": 4, "beta": 0.1}
GRPO["graders"] = [{"type": "regex", "pattern": "[aeo]"}]


def notices(run):
    return [u.message for u in run.updates if isinstance(u, Note) and u.type == "fast_path"]


@pytest.mark.parametrize(
    "family, algorithm",
    [
        ("qwen3.5", "dpo"),
        further("qwen3.5", "reward"),
        further("qwen3.5", GRPO),
        further("qwen3.6-moe", "sft"),
        further("lfm2.5", "kto"),
        further("nemotron3", "dpo"),
        further("gemma4-e2b", "dpo"),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else value,
)
def test_a_job_ends_with_the_stock_paths_weights(rig, published, family, algorithm):
    spec = {"algorithm": algorithm}
    if algorithm == GRPO:  # or its few tokens would all be reasoning, which no grader reads
        spec["chat_template_args"] = {"enable_thinking": False}
    fast, stock = (
        rig.prepare(published(family), pair_rows(), **spec, training=SGD | path).train()
        for path in ({}, {"fast_path": False})
    )
    assert fast.plan.spec.training.fast_path and not notices(fast)
    assert_same_weights(fast.weights, stock.weights, atol=2e-6)


def test_a_job_that_was_planned_on_the_stock_path_resumes_on_it(rig, published, monkeypatch):
    """Earlier releases stored `fast_path: false` in the plan of every hybrid model."""
    run = rig.prepare(published("lfm2.5"))
    run.plan.spec.training.fast_path = False
    monkeypatch.delattr(convolution.FlatTree, "of")
    resumed = run.train(stop_after=2).resumed().train()
    assert len(resumed.metrics) == 2 and not notices(run) + notices(resumed)


def leak_through_the_convolution(monkeypatch):
    def as_one_sequence(tree, reach, device):
        slots = torch.arange(len(tree) + reach)
        return convolution.FlatTree(
            reach, (slots - reach).clamp(min=0), slots[:reach], slots[reach:]
        )

    monkeypatch.setattr(convolution.FlatTree, "of", as_one_sequence)


def leak_through_the_state(monkeypatch):
    """Each branch starts from the first state of the level before, whatever its parent is."""
    real = segments._call

    def with_wrong_parents(*arguments):
        call = real(*arguments)
        return dataclasses.replace(call, parents=None if call.parents is None else 0 * call.parents)

    monkeypatch.setattr(segments, "_call", with_wrong_parents)


@pytest.mark.parametrize(
    "family, leak",
    [
        further("lfm2.5", leak_through_the_convolution),
        further("qwen3.5", leak_through_the_state),
        ("nemotron3", leak_through_the_state),
    ],
)
def test_the_probe_catches_state_that_leaks_between_sequences_even_in_16_bits(
    rig, published, monkeypatch, family, leak
):
    spec = {"dtype": "bfloat16", "training": {"max_steps": 1}}
    assert not notices(rig.prepare(published(family), **spec).train())
    leak(monkeypatch)
    [notice] = notices(rig.prepare(published(family), **spec).train())
    assert "from one sequence into another" in notice and "runs the stock path" in notice


@pytest.mark.further
def test_a_sharded_hybrid_model_trains_as_it_does_on_one_device(rig, published):
    spec = {"algorithm": "dpo", "training": SGD | {"activation_checkpointing": True}}
    alone = rig.prepare(published("qwen3.5"), pair_rows(), **spec).train()
    rig.count, spec["resources"] = 2, {"devices": 2, "strategy": "sharded"}
    run = train_on_ranks(rig.prepare(published("qwen3.5"), pair_rows(), **spec))
    assert not notices(run)
    assert_same_weights(run.weights, alone.weights, atol=1e-5)
