"""Every loss variant and setting gives the losses, gradient norms and weights of stock TRL.

PPO is compared with its papers' formulas. Training is plain SGD, so the weights hold the gradients.
It takes several steps, because many losses agree for as long as the model equals its reference.
"""

import functools
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from core.spec.job import JobSpec
from tests.support.plain_ppo import PlainPpo
from tests.support.replay import replay_completions
from tests.support.rig import further, tensors
from tests.support.stock_trl import Trained, train_with_trl
from tests.support.tiny import TEMPLATE, echo_rows, make_model, make_tokenizer, pair_rows

# Clipping keeps the steepest losses stable. The norm is compared too, so it hides no wrong scale.
SGD = {"optimizer": "sgd", "schedule": "constant", "learning_rate": 0.05, "max_grad_norm": 1.0}
PROMPTS = [{"prompt": row["prompt"]} for row in echo_rows(4)]
ROWS = {
    "sft": echo_rows(5),
    "dpo": pair_rows(12),
    # KTO's KL joins each prompt to another row's completion. With one prompt, any order does.
    "kto": [
        {"prompt": "Say red.", "completion": "blue bird" + " sings" * n, "label": n % 3 > 0}
        for n in range(5)
    ],
    "reward": pair_rows(6),
    **dict.fromkeys(["grpo", "rloo", "ppo"], PROMPTS),
}
RL = {
    "graders": [
        {"type": "contains", "name": word, "reference": word, "weight": weight}
        for word, weight in [("blue", 1.0), ("bird", 0.5), ("cat", -0.3)]
    ],
    "group_size": 3,
    "max_new_tokens": 8,
    "temperature": 1.0,
    "beta": 0.1,
    "clip": 0.2,
    "update_epochs": 2,
}
RL_CHANGES = [
    {"group_size": 4},
    {"max_new_tokens": 4},
    {"temperature": 0.7},
    {"beta": 0.0},
    {"clip": 0.02},
    {"update_epochs": 1},
]
PLAIN_DPO_LOSSES = [
    "sigmoid_norm", "hinge", "ipo", "nca_pair", "bco_pair", "sppo_hard", "aot", "aot_unpaired",
    "apo_zero", "apo_down", "discopop", "sft",
]  # fmt: skip
SMOOTHED_DPO_LOSSES = ["robust", "exo_pair", "udpo", "aot", "aot_unpaired"]

# Each algorithm's settings, and the changes to them that are compared as well.
BASES = {
    "sft": {},
    "dpo": {"beta": 0.5, "loss_type": "sigmoid", "label_smoothing": 0.0},
    "kto": {"beta": 0.5, "loss_type": "kto", "desirable_weight": 1.0, "undesirable_weight": 1.0},
    "reward": {"center_coefficient": 0.0},
    "grpo": RL | {"loss_type": "dapo", "scale_rewards": "group", "clip_high": None},
    "rloo": RL | {"normalize_advantages": False},
    "ppo": RL
    | {"minibatches": 1, "gamma": 1.0, "gae_lambda": 0.95, "missing_terminator_penalty": 1.0}
    | {"value_coefficient": 1.0, "value_clip": 0.2}
    | {"whiten_advantages": True, "whiten_rewards": False},
}
CHANGES = {
    "dpo": [
        {"beta": 0.1},
        *({"loss_type": loss} for loss in PLAIN_DPO_LOSSES),
        *({"loss_type": loss, "label_smoothing": 0.2} for loss in SMOOTHED_DPO_LOSSES),
        {"loss_type": {"sigmoid": 0.8, "bco_pair": 0.2, "sft": 1.0}},
        {"loss_type": {"robust": 1.0, "hinge": 0.5, "ipo": 0.1}, "label_smoothing": 0.1},
        {"loss_type": {"aot": 1.0, "sft": 0.3}},
        {"loss_type": {"aot_unpaired": 1.0, "sft": 0.3}},
    ],
    "kto": [
        {"beta": 0.1},
        {"loss_type": "apo_zero_unpaired"},
        {"desirable_weight": 1.5},
        {"undesirable_weight": 2.0},
    ],
    "reward": [{"center_coefficient": 0.1}],
    "grpo": [
        *RL_CHANGES,
        {"loss_type": "grpo"},
        {"loss_type": "dr_grpo"},
        {"loss_type": "dr_grpo", "beta": 0.0, "group_size": 2, "scale_rewards": "none"},
        {"scale_rewards": "batch"},
        {"scale_rewards": "none"},
        {"clip_high": 0.02},
    ],
    "rloo": [*RL_CHANGES, {"normalize_advantages": True}, {"beta": 0.0, "update_epochs": 1}],
    "ppo": [
        *RL_CHANGES,
        {"gamma": 0.8},
        {"gae_lambda": 0.5},
        {"missing_terminator_penalty": 0.0},
        {"value_coefficient": 0.3},
        {"value_clip": 0.005},
        {"whiten_advantages": False},
        {"whiten_rewards": True},
    ],
}
# What has no counterpart in TRL's losses, and the tests that check it instead.
SETTINGS_TESTED_ELSEWHERE = {
    "graders": "tests/core/graders",
    "environment": "tests/core/episodes",
    "reference": "tests/core/algorithms/test_preferences.py",
    "minibatches": "tests/core/algorithms/test_against_trl.py",  # with PPO: TRL splits groups
    "stop": "tests/core/algorithms/test_reinforcement.py",
    "top_k": "tests/core/engine",
    "top_p": "tests/core/engine",
}
ALGORITHMS_TESTED_ELSEWHERE = {
    "diffusion": "tests/core/algorithms/diffusion/test_loss.py",
    "classify": "tests/core/algorithms/test_classify.py",  # against transformers' own loss
    "distill": "tests/core/algorithms/test_distill.py",
    **dict.fromkeys(["orpo", "simpo"], "tests/core/algorithms/test_reference_free.py"),
}


@pytest.fixture(scope="module")
def model_for(model_root):
    """With no newline after a turn: TRL would train on that, and Tunery does not."""

    @functools.cache
    def folder(name):
        tokenizer = make_tokenizer(template=TEMPLATE.replace("<|end|>\n", "<|end|>"))
        path = model_root / f"against-trl-{name}"
        # Small weights put DPO's pairs close together, so that training reorders them for aot.
        sizes = {"hidden_size": 32, "initializer_range": 0.02 if name == "dpo" else 0.1}
        make_model(path, tokenizer=tokenizer, num_hidden_layers=1, **sizes)
        if name == "reward":  # both sides must start from the same head
            scorer = AutoModelForSequenceClassification.from_pretrained(path, num_labels=1)
            scorer.save_pretrained(path)
        return path

    return folder


def training_for(name):
    # The plain PPO does not clip its gradient.
    return SGD | {"max_steps": 3} | ({"max_grad_norm": 0.0} if name == "ppo" else {})


def train_with_tunery(rig, monkeypatch, folder, rows, algorithm, training):
    replay_completions(monkeypatch, folder)
    run = rig.prepare(
        folder,
        rows,
        algorithm=algorithm,
        lora=None,
        data={"eval_fraction": 0.0},
        training=training | {"batch_size": len(rows)},
    ).train()
    losses, norms = ([step[key] for step in run.metrics] for key in ("loss", "grad_norm"))
    return Trained(losses, norms, tensors(run.weights))


def train_reference(folder, rows, algorithm, training):
    if algorithm["name"] != "ppo":
        return train_with_trl(folder, rows, algorithm, training)
    return PlainPpo(folder, algorithm, training["learning_rate"]).train(rows, training["max_steps"])


@functools.cache
def reference_without_changes(folder, name):
    return train_reference(folder, ROWS[name], {"name": name, **BASES[name]}, training_for(name))


def assert_same(ours, theirs):
    assert ours.losses == pytest.approx(theirs.losses, rel=1e-4, abs=1e-5)
    assert ours.grad_norms == pytest.approx(theirs.grad_norms, rel=1e-4, abs=1e-5)
    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=2e-6)


@pytest.mark.parametrize(
    "name, changes",
    [
        *(pytest.param(name, {}, id=name) for name in BASES),
        *(further(name, one, id=f"{name} {one}") for name in CHANGES for one in CHANGES[name]),
    ],
)
def test_training_equals_the_reference(rig, monkeypatch, model_for, name, changes):
    folder = model_for(name)
    job = folder, ROWS[name], {"name": name, **BASES[name], **changes}, training_for(name)
    ours, unchanged = (
        train_with_tunery(rig, monkeypatch, *job),
        reference_without_changes(folder, name),
    )
    assert_same(ours, train_reference(*job) if changes else unchanged)
    if changes:
        with pytest.raises(AssertionError):  # otherwise this case would pass with no such setting
            assert_same(ours, unchanged)


@pytest.mark.further
def test_ktos_kl_joins_each_prompt_to_the_other_completion(rig, monkeypatch, model_for):
    rows = [
        {"prompt": "Say red cat.", "completion": "blue bird sings", "label": True},
        {"prompt": "Say dog today.", "completion": "blue bird runs", "label": False},
    ]
    algorithm = {"name": "kto", **BASES["kto"], "desirable_weight": 3.0}
    job = model_for("kto"), rows, algorithm, training_for("kto")
    ours = train_with_tunery(rig, monkeypatch, *job)
    assert_same(ours, train_with_trl(*job))
    algorithm["loss_type"] = "apo_zero_unpaired"  # the same loss wherever the KL is 0
    assert ours.losses != pytest.approx(train_with_trl(*job).losses, abs=1e-3)


@pytest.mark.further
def test_minibatches_are_updates_on_whole_groups(rig, monkeypatch, model_for):
    algorithm = {"name": "ppo", **BASES["ppo"], "minibatches": 2, "update_epochs": 1}
    folder, rows, training = model_for("ppo"), PROMPTS[:2], training_for("ppo") | {"max_steps": 1}
    ours = train_with_tunery(rig, monkeypatch, folder, rows, algorithm, training)
    orders = [train_reference(folder, order, algorithm, training) for order in (rows, rows[::-1])]
    assert_same(ours, min(orders, key=lambda theirs: abs(theirs.losses[0] - ours.losses[0])))


def algorithms_in_the_schema():
    """Returns the schemas of each training algorithm's settings, by the algorithm's name."""
    schema = JobSpec.model_json_schema()
    [union] = [one for one in schema["properties"]["algorithm"]["anyOf"] if "discriminator" in one]
    return {
        name: schema["$defs"][reference.rpartition("/")[2]]["properties"]
        for name, reference in union["discriminator"]["mapping"].items()
        if name not in ("merge", "evaluate", "predict")
    }


def test_every_algorithm_setting_and_variant_of_the_spec_is_compared():
    algorithms = algorithms_in_the_schema()
    assert algorithms.keys() == BASES.keys() | ALGORITHMS_TESTED_ELSEWHERE.keys()
    for name, base in BASES.items():
        for setting in algorithms[name].keys() - {"name", *SETTINGS_TESTED_ELSEWHERE}:
            tried = {str(case[setting]) for case in (base, *CHANGES[name]) if setting in case}
            schema = algorithms[name][setting]
            variants = {v for part in schema.get("anyOf", [schema]) for v in part.get("enum", [])}
            assert len(tried) > 1 and variants <= tried, f"Add a case for {name}'s {setting}."
    for path in (SETTINGS_TESTED_ELSEWHERE | ALGORITHMS_TESTED_ELSEWHERE).values():
        assert (Path(__file__).parents[3] / path).exists()
