"""The loss and its noise."""

import math

import pytest
import torch
from transformers import AutoModelForMaskedLM

from core.algorithms.diffusion import SCHEDULES, fixed_noise, training_noise
from core.data.token_file import read_tokens
from core.engine.batches import collate
from core.errors import TuneryError
from core.models import sources
from core.models.loading import load_base
from tests.support.ranks import train_on_ranks
from tests.support.rig import assert_same_weights, batches_of, further
from tests.support.tiny import echo_rows

ALPHAS = {"linear": lambda t: 1 - t, "cosine": lambda t: 1 - math.cos(math.pi / 2 * (1 - t))}
SGD = {"optimizer": "sgd", "learning_rate": 0.05}


def rows_of(*lengths):
    return [
        {"input_ids": [list(range(n + 2))], "trained": [[False] * 2 + [True] * n]} for n in lengths
    ]


def masked_losses(model, ids, masked, mask_id, shift):
    """Of one sequence alone, from the whole of the model's logits."""
    with torch.no_grad():
        logits = model(input_ids=torch.where(masked, mask_id, ids)[None]).logits[0]
    log_probs = logits.double().log_softmax(dim=-1)
    return {at: -log_probs[at - shift, ids[at]].item() for at in range(len(ids)) if masked[at]}


@pytest.mark.parametrize("family, schedule", [("modernbert", "linear"), ("dream", "cosine")])
def test_the_losses_equal_an_independent_computation(rig, base, monkeypatch, family, schedule):
    batches = batches_of("diffusion", monkeypatch)
    algorithm = {"name": "diffusion", "schedule": schedule, "eval_draws": 2}
    training = {"max_steps": 1, "batch_size": 8, "micro_batch_tokens": 100}
    run = rig.run(base(family), algorithm=algorithm, training=training)
    mask_id, shift = run.plan.diffusion.mask_id, int(family == "dream")
    if family == "dream":
        source = sources.local(base(family))
        model = load_base(source, dtype="float32", device="cpu", attention="eager", head="masks")
    else:
        model = AutoModelForMaskedLM.from_pretrained(base(family))

    total = maskable = 0
    assert len(batches) > 1
    for batch in batches:
        for row, length in enumerate(batch["attention_mask"].sum(dim=1)):
            ids, masked = batch["input_ids"][row, :length], batch["masked"][row, :length]
            assert (batch["labels"][row, :length][masked] >= 0).all()
            losses = masked_losses(model, ids, masked, mask_id, shift)
            total += batch["weight"][row].item() * sum(losses.values())
            maskable += int((batch["labels"][row] >= 0).sum())
    assert maskable == 8 * run.plan.spec.algorithm.reply_length
    assert run.metrics[0]["loss"] == pytest.approx(total / maskable, rel=1e-5)

    total = replied = 0
    for example in read_tokens(run.task.prepared)["eval"]:
        ids, start = example["input_ids"][0], example["trained"][0].index(True)
        end = ids.index(run.plan.vocabulary.stop_ids[0], start) + 1
        for number in range(2):
            masked = fixed_noise(collate([example], 0), number, 2)["masked"][0]
            losses = masked_losses(model, torch.tensor(ids), masked, mask_id, shift)
            reply = sum(loss for at, loss in losses.items() if at < end)
            total += reply * (len(ids) - start) / len(losses) / 2
        replied += end - start
    assert run.report.held_out.before == pytest.approx(total / replied, rel=1e-5)


@pytest.mark.parametrize("schedule", ALPHAS)
def test_each_schedule_masks_and_weighs_as_published(schedule):
    alpha = ALPHAS[schedule]
    for t in (0.001, 0.3, 0.99):
        slope = (alpha(t + 1e-6) - alpha(t - 1e-6)) / 2e-6
        assert SCHEDULES[schedule](t) == pytest.approx((1 - alpha(t), -slope / (1 - alpha(t))))
    batch = training_noise(collate(rows_of(*[400] * 400), 0), schedule, seed=0, step=0)
    shares = batch["masked"].sum(dim=1) / 400
    assert shares.min() < 0.05 and shares.max() > 0.95 and not batch["masked"][:, :2].any()
    assert (shares * batch["weight"]).mean() == pytest.approx(1, abs=0.1)


def test_noise_changes_with_the_step_and_not_with_the_other_rows():
    short, long = collate(rows_of(40, 5), 0), collate(rows_of(40, 90), 0)

    def first(batch, seed=0, step=3):
        return training_noise(batch, "linear", seed, step)["masked"][0, :42].tolist()

    assert first(short) == first(long)
    assert first(short, step=4) != first(short) != first(short, seed=1)
    moved = collate(rows_of(90, 7, 40), 0)
    for number in range(4):
        own = fixed_noise(short, number, 4)["masked"][0]
        assert own.tolist() == fixed_noise(moved, number, 4)["masked"][2, :42].tolist()
        assert 10 * number < own.sum() <= 10 * (number + 1)


def test_the_gradient_does_not_depend_on_how_a_batch_is_cut(rig, base):
    rows = [row | {"prompt": row["prompt"] * (1 + n % 3)} for n, row in enumerate(echo_rows())]
    spec = {"algorithm": {"name": "diffusion", "reply_length": 4}, "lora": None}
    whole, cut = (
        rig.prepare(base("llada"), rows, training=SGD | {"micro_batch_tokens": n}, **spec).train()
        for n in (10**4, 1)
    )
    assert_same_weights(whole.weights, cut.weights, atol=1e-6)


def test_a_step_that_masks_nothing_does_no_harm(rig, base):
    rows = [{"text": "red"}, {"text": "cat"}]
    training = {"max_steps": 12, "batch_size": 1}
    run = rig.prepare(base("distilbert"), rows, algorithm="diffusion", training=training).train()
    empty = [step for step in run.metrics if step["masked_share"] == 0]
    assert empty and all(step["loss"] == step["grad_norm"] == 0 for step in empty)


@pytest.mark.parametrize("family, lora", [("bert", {"dropout": 0.1}), ("llada", None)])
def test_a_resumed_job_draws_the_same_noise(rig, base, family, lora):
    training = {"max_steps": 6, "activation_checkpointing": True}
    spec = {"algorithm": "diffusion", "lora": lora, "training": training}
    whole = rig.prepare(base(family), echo_rows(12), **spec).train()
    stopped = rig.prepare(base(family), echo_rows(12), **spec).train(stop_after=4)
    resumed = stopped.resumed().train()
    assert [m["loss"] for m in stopped.metrics + resumed.metrics] == [
        m["loss"] for m in whole.metrics
    ]
    assert_same_weights(resumed.weights, whole.weights)


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(
    "strategy, family, lora",
    [
        further("sharded", "modernbert", None),
        further("data_parallel", "llada", {}),
    ],
)
def test_two_ranks_train_what_one_does(rig, base, strategy, family, lora):
    rig.count = 2
    spec = {
        "algorithm": "diffusion",
        "lora": lora,
        "data": {"eval_fraction": 0.25},
        "training": SGD,
    }
    alone = rig.run(base(family), echo_rows(12), **spec)
    resources = {"devices": 2, "strategy": strategy}
    run = train_on_ranks(rig.prepare(base(family), echo_rows(12), resources=resources, **spec))
    run.export().evaluate().check()
    assert_same_weights(run.artifact("merged"), alone.artifact("merged"), atol=1e-5)
    assert run.report.held_out.after == pytest.approx(alone.report.held_out.after, rel=1e-4)


def test_a_model_that_stays_causal_fails_before_its_first_step(rig, base, monkeypatch):
    monkeypatch.setattr("core.models.heads.read_both_ways", lambda config: None)
    run = rig.prepare(base("llama"), algorithm="diffusion")
    with pytest.raises(TuneryError, match="attention stays causal"):
        run.train()
    assert not run.metrics
