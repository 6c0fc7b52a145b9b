"""A model's layers spread over two simulated cards."""

import multiprocessing

import pytest

from core.stages.dispatch import run_stage
from tests.support.simulated_cuda.cards import Card
from tests.support.simulated_cuda.process import on_cards
from tests.support.tiny import make_model

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.further, pytest.mark.xdist_group("cards")]
LAYERS = {"devices": 2, "strategy": "layers"}
GRPO = {
    "name": "grpo",
    "graders": ["similarity"],
    "max_new_tokens": 3,
    "group_size": 2,
    "beta": 0.1,
}


@pytest.fixture(scope="module")
def deep(model_root):
    return make_model(model_root / "deep", num_hidden_layers=4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"lora": None}, marks=pytest.mark.slow),
        pytest.param({"quantization": "nf4"}, marks=pytest.mark.slow),
        pytest.param({"algorithm": "dpo", "lora": None}, marks=pytest.mark.slow),
        pytest.param({"algorithm": "reward"}, marks=pytest.mark.slow),
        pytest.param({"algorithm": GRPO}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_layers_on_two_cards_give_the_losses_of_one(rig, deep, settings):
    alone = rig.train(rig.small_job(deep, **settings))
    spread = rig.use(Card(), Card(uuid="GPU-1")).run(deep, resources=LAYERS, **settings)
    assert all(card.calls["varlen_attn"] for card in rig.cards)
    assert [step["loss"] for step in spread.metrics] == pytest.approx(
        [step["loss"] for step in alone.metrics], rel=0.02, abs=1e-3
    )


@pytest.mark.parametrize(
    "family",
    [
        "gemma4-e2b",  # a multimodal wrapper, with an adapted layer that is placed by itself
        pytest.param("gpt-oss-bf16", marks=pytest.mark.slow),  # a router's loss from both cards
    ],
)
def test_a_published_family_trains_on_two_cards_on_the_fast_path(rig, published, family):
    run = rig.use(Card(), Card(uuid="GPU-1")).run(published(family), resources=LAYERS)
    assert all(card.calls["aten::_softmax"] or card.calls["varlen_attn"] for card in rig.cards)
    assert run.plan.spec.training.fast_path
    assert not [update for update in run.updates if getattr(update, "type", "") == "fast_path"]


def train_on_ranks(run):
    receiver, sender = multiprocessing.Pipe(duplex=False)
    outcome = run_stage("train", run.task.model_dump(mode="json"), sender.send, lambda: False)
    assert outcome.kind == "finished", outcome
    while receiver.poll():
        run.updates.append(receiver.recv())
    return run


@pytest.mark.slow
def test_a_rank_on_each_card_gives_the_losses_of_one(rig, tiny):
    """The ranks talk through gloo, and each sees its card as cuda:0."""
    alone = rig.train(rig.small_job(tiny()))
    run = rig.use(Card(), Card(uuid="GPU-1")).small_job(tiny(), resources={"devices": 2})
    shared = on_cards(rig.cards, train_on_ranks, run)
    assert run.plan.spec.resources.strategy == "data_parallel"
    assert [step["loss"] for step in shared.metrics] == pytest.approx(
        [step["loss"] for step in alone.metrics], rel=0.02
    )
