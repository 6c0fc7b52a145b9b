import math

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from core.algorithms.sft import SftAlgorithm, sft_loss
from core.engine.batches import collate, split
from core.errors import TuneryError
from core.learner import Loss
from core.protocol.tasks import HeldOutMeasured, Note
from tests.support.rig import assert_same_weights, batches_of, tensors
from tests.support.tiny import echo_rows, make_model

NO_SPLIT = {"eval_fraction": 0.0}


def independent_loss(folder, rows):
    """Cross-entropy on the replies by plain transformers, one row at a time."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    losses = []
    for row in rows:
        messages = [{"role": "user", "content": row["prompt"]}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        reply = tokenizer(row["completion"] + "<|end|>", add_special_tokens=False)["input_ids"]
        logits = model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        losses.append(
            torch.nn.functional.cross_entropy(logits, torch.tensor(reply), reduction="none")
        )
    return torch.cat(losses).mean().item()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma"])
def test_losses_equal_a_cross_entropy_computed_independently(rig, tiny, family):
    rows, held_out = echo_rows(12)[:7], echo_rows(12)[7:]
    training = {"batch_size": 7, "max_steps": 2, "micro_batch_tokens": 50}
    run = rig.run(tiny(family), rows, data={"eval": rig.file(held_out)}, training=training)
    loss, merged = run.report.held_out, run.artifact("merged")
    assert run.metrics[0]["loss"] == pytest.approx(independent_loss(tiny(family), rows), abs=1e-4)
    assert loss.before == pytest.approx(independent_loss(tiny(family), held_out), abs=1e-4)
    assert loss.after == pytest.approx(independent_loss(merged, held_out), abs=1e-4)


def test_the_first_batch_holds_the_tokens_of_the_preview(rig, tiny, monkeypatch):
    batches = batches_of("sft", monkeypatch)
    run = rig.prepare(tiny(), echo_rows(4), training={"max_steps": 1}).train()
    decode = AutoTokenizer.from_pretrained(tiny()).decode
    [batch] = batches
    seen = {
        (decode(ids[mask == 1]), decode(labels[labels != -100]))
        for ids, mask, labels in zip(
            *map(batch.get, ("input_ids", "attention_mask", "labels")), strict=True
        )
    }
    shown = {
        ("".join(s.text for s in row.spans), "".join(s.text for s in row.spans if s.trained))
        for row in run.plan.preview
    }
    assert seen == shown and len(seen) == 4


@pytest.mark.parametrize(
    "change", [{"micro_batch_tokens": 1}, {"activation_checkpointing": True}], ids=str
)
def test_how_a_step_is_computed_does_not_change_its_gradient(rig, tiny, change):
    plain = {
        "batch_size": 8,
        "max_steps": 2,
        "optimizer": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 0.0,
    }
    whole = rig.prepare(tiny(), training=plain).train()
    cut = rig.prepare(tiny(), training=plain | change).train()
    assert_same_weights(whole.weights, cut.weights, atol=1e-6)
    assert whole.metrics[1]["grad_norm"] == pytest.approx(cut.metrics[1]["grad_norm"], rel=1e-4)


def test_micro_batches_keep_every_row_within_the_budget():
    examples = [{"input_ids": [[7] * n], "trained": [[True] * n]} for n in (3, 30, 9, 10, 2)]
    parts = split(collate(examples, pad_id=0), token_budget=20)
    assert [tuple(part["input_ids"].shape) for part in parts] == [(1, 30), (2, 10), (2, 3)]
    assert [part["example"].tolist() for part in parts] == [[1], [3, 2], [0, 4]]


@pytest.mark.parametrize(
    ("family", "stop_after", "settings"),
    [
        ("llama", 4, {"lora": {"dropout": 0.2}}),
        ("llama", 3, {"lora": {"dropout": 0.2}}),
        ("llama", 5, {"quantization": "nf4", "chat_template": "chatml"}),
        ("gpt2", 4, {"lora": {"modules_to_save": ["wte"]}}),
        ("moe", 4, {"lora": None}),
    ],
    ids=["mid epoch 2", "on its edge", "QLoRA with new tokens", "tied embedding", "full weights"],
)
def test_a_resumed_run_ends_with_the_uninterrupted_weights(rig, tiny, family, stop_after, settings):
    spec = {"data": NO_SPLIT, "training": {"max_steps": 8, "warmup_steps": 2}, **settings}
    straight = rig.prepare(tiny(family), echo_rows(10), **spec).train()
    stopped = rig.prepare(tiny(family), echo_rows(10), **spec).train(stop_after)
    assert stopped.weights is None and stopped.checkpoints[-1].name == f"checkpoint-{stop_after}"
    resumed = stopped.resumed().train()
    assert_same_weights(straight.weights, resumed.weights)
    losses = [step["loss"] for step in stopped.metrics + resumed.metrics]
    assert losses == [step["loss"] for step in straight.metrics]


def test_a_damaged_checkpoint_gives_way_to_the_one_before(rig, tiny):
    first = rig.prepare(tiny(), training={"checkpoint_every": 2}).train()
    (first.weights / "optimizer.pt").write_bytes(b"torn")
    second = first.resumed().train()
    assert "checkpoint-4 is damaged (optimizer.pt" in second.updates[0].message
    assert len(second.metrics) == 2
    assert_same_weights(first.weights, second.weights)


def test_resuming_after_the_last_step_trains_no_further(rig, tiny):
    first = rig.prepare(tiny()).train()
    second = first.resumed().train().export().evaluate().check()
    assert second.metrics == [] and second.weights == first.weights
    assert second.report.held_out.after < second.report.held_out.before


def test_the_seed_decides_the_result(rig, tiny):
    first, again, other = (rig.prepare(tiny(), training={"seed": s}).train() for s in (1, 1, 2))
    assert_same_weights(first.weights, again.weights)
    assert first.metrics[0]["loss"] != other.metrics[0]["loss"]


@pytest.mark.parametrize(
    ("training", "shares"),
    [
        ({}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "constant", "warmup_ratio": 0.5}, [0, 0.5, 1, 1]),
        ({"schedule": "cosine"}, [(1 + math.cos(math.pi * n / 4)) / 2 for n in range(4)]),
    ],
)
def test_the_learning_rate_follows_the_schedule(rig, tiny, training, shares):
    run = rig.prepare(tiny(), training=training | {"learning_rate": 1e-3}).train()
    assert [step["learning_rate"] / 1e-3 for step in run.metrics] == pytest.approx(shares)


@pytest.mark.parametrize("optimizer", ["adafactor", "adamw_8bit"])
def test_other_optimizers_learn(rig, tiny, optimizer):
    run = rig.run(tiny(), training={"optimizer": optimizer})
    assert run.report.held_out.after < run.report.held_out.before


def test_clipping_bounds_the_step_and_decay_shrinks_the_weights(rig, tiny):
    step = {"max_steps": 1, "optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.01}
    clipped = tensors(rig.prepare(tiny(), training=step).train().weights)
    moved = torch.cat([tensor.flatten() for name, tensor in clipped.items() if "lora_B" in name])
    assert moved.norm().item() == pytest.approx(0.01, rel=1e-3)

    # A gets no gradient in the first step, since B is zero: only decay moves it.
    step = {"max_steps": 1, "learning_rate": 0.01, "weight_decay": 10.0}
    decayed = tensors(rig.prepare(tiny(), training=step).train().weights)
    name = next(name for name in decayed if "lora_A" in name)
    torch.testing.assert_close(decayed[name], 0.9 * clipped[name])


def test_held_out_loss_comes_before_during_and_after(rig, tiny):
    run = rig.prepare(tiny(), training={"max_steps": 5, "eval_every": 2}).train()
    assert [u.step for u in run.evaluate().updates if isinstance(u, HeldOutMeasured)] == [
        0,
        2,
        4,
        5,
    ]


def test_epochs_set_the_steps_and_each_token_is_seen_once_an_epoch(rig, tiny):
    run = rig.prepare(
        tiny(), echo_rows(10), data=NO_SPLIT, training={"max_steps": None, "epochs": 2}
    )
    assert len(run.train().metrics) == run.plan.steps == 6
    assert sum(step["tokens"] for step in run.metrics) == 2 * run.plan.tokens.total


def test_lasting_nan_fails_the_job_and_names_the_step(rig):
    folder = make_model(rig.folder / "nan")
    weights = tensors(folder)
    weights["model.norm.weight"][0] = math.nan
    save_file(weights, folder / "model.safetensors")
    run = rig.prepare(folder, training={"max_steps": 20})
    with pytest.raises(TuneryError, match="from step 1 to step 3") as raised:
        run.train()
    assert raised.value.code == "loss_not_finite" and run.metrics[0]["loss"] is None


def test_one_bad_step_is_skipped_and_said(rig, tiny, monkeypatch):
    factors = iter([1, math.nan, 1, 1])  # each step is one micro-batch

    def poisoned(*given):
        return Loss(sft_loss(*given).value * next(factors))

    monkeypatch.setattr(SftAlgorithm, "loss", staticmethod(poisoned))
    run = rig.run(tiny())
    assert [u.message[:6] for u in run.updates if isinstance(u, Note) and u.level == "warn"] == [
        "Step 2"
    ]
    assert all(tensor.isfinite().all() for tensor in tensors(run.weights).values())


def test_a_run_that_changes_nothing_is_no_success(rig, tiny):
    run = rig.prepare(tiny(), training={"max_steps": 1, "warmup_steps": 5})
    assert any("warm-up ends at step 5" in text for text in run.plan.warnings)
    with pytest.raises(TuneryError, match="did not change the model"):
        run.train()


def test_weights_that_the_file_lacks_are_not_made_up(rig):
    folder = make_model(rig.folder / "partial")
    weights = tensors(folder)
    del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(TuneryError, match="lack 1 tensors.*lm_head.weight"):
        rig.run(folder)


def test_a_base_that_changed_after_the_plan_is_noticed(rig):
    run = rig.prepare(make_model(rig.folder / "base"))
    make_model(rig.folder / "base", seed=1)
    with pytest.raises(TuneryError, match="have changed since they were pinned"):
        run.train()
