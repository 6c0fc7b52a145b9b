"""The settings that only a plan can work out: epochs' ends, a scaled rate, the whole context."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from core.data.token_file import read_tokens
from tests.support.tiny import echo_rows


def test_each_epoch_is_saved_and_measured_once_with_its_token_accuracy(rig, tiny):
    training = {"max_steps": 7, "keep_epochs": 2, "eval_every": 100}
    run = rig.run(tiny(), echo_rows(20), data={"eval_fraction": 0.5}, lora=None, training=training)
    assert [folder.name for folder in run.checkpoints] == [f"checkpoint-{n}" for n in (3, 6, 7)]
    curve = [update for update in run.updates if update.kind == "held_out"]
    assert [update.step for update in curve] == [0, 3, 6, 7]

    model, hits = AutoModelForCausalLM.from_pretrained(run.artifact("merged")), []
    for example in read_tokens(run.task.prepared)["eval"]:
        ids, trained = torch.tensor(example["input_ids"]), torch.tensor(example["trained"])
        hits += (model(ids).logits.argmax(-1)[:, :-1] == ids[:, 1:])[trained[:, 1:]].tolist()
    [last] = [update.metrics for update in curve if update.step == 7]
    assert 0 < last["eval_mean_token_accuracy"] == pytest.approx(sum(hits) / len(hits))


def test_a_planned_spec_gives_the_same_rate_and_length_again(rig, tiny):
    asked = {"learning_rate_multiplier": 3, "whole_context": True}
    plan = rig.plan(tiny(), lora=None, training=asked)
    first = plan.spec.training
    again = rig.plan(tiny(), lora=None, training=first.model_dump()).spec.training
    assert first.learning_rate == pytest.approx(3 * plan.default_learning_rate)
    assert first.max_length == 2048 and again == first
    assert rig.plan(tiny(), training=asked | {"max_length": 99}).spec.training.max_length == 99
