"""ORPO and SimPO, which learn from pairs with no reference model."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl.experimental import cpo, orpo

from core.algorithms.orpo import log_odds
from core.protocol.tasks import HeldOutMeasured
from core.workspace.job import Job
from tests.support.rig import assert_same_weights, further, tensors
from tests.support.tiny import TEMPLATE, make_model, make_tokenizer, pair_rows

NAMES = ["orpo", "simpo"]
ROWS, STEPS, RATE = pair_rows(6), 3, 0.05


class OrpoOnCompletions(orpo.ORPOTrainer):
    """TRL's ORPO, with the SFT loss of its CPO trainer, which leaves the prompt out."""

    loss_type, cpo_alpha = "simpo", 1.0  # these ask CPO's pass for means per token, and that loss
    concatenated_forward = cpo.CPOTrainer.concatenated_forward
    pad_token_id = 0


def train_with_trl(folder, output, trainer_class, config_class, settings):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    # With any other EOS, TRL would add that after the end of the turn.
    tokenizer.eos_token = tokenizer.pad_token = "<|end|>"
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [{key: [{"role": roles[key], "content": row[key]}] for key in roles} for row in ROWS]
    args = config_class(
        str(output),
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        per_device_train_batch_size=len(rows),
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        logging_steps=1,
        activation_checkpointing=False,
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    trainer = trainer_class(
        str(folder), args=args, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    return trainer.state.log_history[:STEPS], dict(trainer.model.state_dict())


SIMPO = {"loss_type": "simpo", "beta": 2.0, "simpo_gamma": 1.0, "cpo_alpha": 0.0}
CASES = {
    "orpo": ({"name": "orpo", "beta": 0.5}, OrpoOnCompletions, orpo.ORPOConfig, {"beta": 0.5}),
    "orpo-on-prompt": (
        {"name": "orpo", "train_on_prompt": True},
        orpo.ORPOTrainer,
        orpo.ORPOConfig,
        {},
    ),
    "simpo": ("simpo", cpo.CPOTrainer, cpo.CPOConfig, SIMPO),
    "simpo-all-settings": (
        {"name": "simpo", "beta": 3.0, "gamma": 0.4, "label_smoothing": 0.2, "sft_weight": 0.3},
        cpo.CPOTrainer,
        cpo.CPOConfig,
        SIMPO | {"beta": 3.0, "simpo_gamma": 0.4, "label_smoothing": 0.2, "cpo_alpha": 0.3},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_and_gradients_equal_trls_though_each_pair_runs_alone(rig, case):
    """Training is plain SGD, so the weights hold the gradients."""
    algorithm, *theirs = CASES[case]
    # TRL would train on a newline after the end of a turn, so the template has none.
    tokenizer = make_tokenizer(template=TEMPLATE.replace("<|end|>\n", "<|end|>"))
    folder = make_model(rig.folder / "model", tokenizer=tokenizer, num_hidden_layers=1)
    training = {"optimizer": "sgd", "schedule": "constant", "learning_rate": RATE}
    training |= {"max_steps": STEPS, "batch_size": len(ROWS), "micro_batch_tokens": 1}
    training |= {"warmup_steps": 0, "max_grad_norm": 1.0}
    ours = rig.prepare(
        folder, ROWS, algorithm=algorithm, lora=None, data={"eval_fraction": 0.0}, training=training
    ).train()
    steps, weights = train_with_trl(folder, rig.folder / "trl", *theirs)
    names = {"loss": "loss", "grad_norm": "grad_norm", "margin": "rewards/margins"}
    for name, in_trl in names.items():
        expected = pytest.approx([step[in_trl] for step in steps], rel=1e-4, abs=1e-5)
        assert [step[name] for step in ours.metrics] == expected
    torch.testing.assert_close(tensors(ours.weights), weights, rtol=0, atol=2e-6)
    assert any("train_on_prompt" in text for text in ours.plan.warnings) == ("prompt" in case)


def spec_of(rig, name, held_out):
    training = {"max_steps": 9, "batch_size": 6, "learning_rate": 4e-3}
    return {
        "algorithm": {"name": name, "beta": 1.0},
        "data": {"eval": rig.file(held_out)},
        "training": training | {"eval_every": 9, "keep_epochs": 1},
    }


@pytest.mark.parametrize("name", NAMES)
def test_it_learns_the_preference_and_resumes_exactly(rig, tiny, name):
    rows = pair_rows(40)
    spec = spec_of(rig, name, rows[24:])
    whole = rig.run(tiny(), rows[:24], **spec)
    report, accuracy = whole.report, whole.report.measures["accuracy"]
    assert (report.verdict, report.decided_by) == ("better", "loss")
    assert accuracy.after >= 0.75 > accuracy.before
    # Training and the report score by different forward passes, and use the same measure.
    *_, last = (update for update in whole.updates if isinstance(update, HeldOutMeasured))
    assert (last.step, last.metrics) == (9, {"eval_accuracy": accuracy.after})
    assert last.loss == pytest.approx(report.held_out.after, abs=1e-4)
    stopped = rig.prepare(tiny(), rows[:24], **spec).train(stop_after=6)
    assert_same_weights(stopped.resumed().train().weights, whole.weights)


@pytest.mark.parametrize("name", ["orpo", further("simpo")])
def test_learning_the_opposite_preference_is_worse(rig, tiny, name):
    rows = pair_rows(40)
    flipped = [row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows[24:]]
    report = rig.run(tiny(), rows[:24], **spec_of(rig, name, flipped)).report
    assert report.verdict == "worse" and report.measures["accuracy"].after <= 0.25


@pytest.mark.parametrize("name", NAMES)
def test_no_reference_model_is_planned_loaded_or_run(rig, tiny, name, monkeypatch):
    spec = {"lora": None, "data": {"eval_fraction": 0.0}, "training": {"max_steps": 1}}
    run = rig.prepare(tiny(), ROWS, algorithm=name, **spec)
    with_reference = rig.prepare(tiny(), ROWS, algorithm="dpo", **spec)
    assert run.plan.device.memory_bytes < with_reference.plan.device.memory_bytes

    loads, load = [], Job.load
    monkeypatch.setattr(Job, "load", lambda *given, **more: loads.append(1) or load(*given, **more))
    monkeypatch.delattr("core.learner.passes.Passes.collect")  # every pass without gradients
    assert len(run.train().metrics) == len(loads) == 1


def test_the_odds_of_a_certain_completion_are_finite():
    certain = torch.zeros(1, requires_grad=True)
    log_odds(certain).backward()
    assert 10 < log_odds(certain) < 20 and certain.grad.isfinite()
