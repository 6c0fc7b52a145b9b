"""Every algorithm's step metrics and held-out measures must equal the values stored beside this.

A refactor must leave them as they are. After a change that is meant to move them, or to add an
algorithm, rewrite them and review the diff:

    REWRITE_GOLDEN_LOSSES=1 pytest -m "" tests/core/algorithms/test_golden_losses.py

A job may report metrics that are not stored, but it may not drop one that is.
"""

import json
import os
from pathlib import Path

import pytest

from core.data.measured import PROMPTS
from core.folders import remove
from core.protocol.tasks import HeldOutMeasured
from tests.support.replay import replay_completions
from tests.support.tiny import echo_rows, labelled_rows, make_model, pair_rows

STORED = Path(__file__).with_name("golden_losses")
# Other vector instructions and matrix kernels move a value by far less than this.
TOLERANCE = {"rel": 3e-4, "abs": 2e-5}
MACHINE_METRICS = {"tokens_per_second", "device_memory_bytes"}

# Twelve rows in batches of five give a short last batch and a second epoch.
TRAINING = {
    "max_steps": 4,
    "batch_size": 5,
    "seed": 7,
    "optimizer": "adamw",
    "schedule": "linear",
    "warmup_steps": 0,
    "weight_decay": 0.1,
    "max_grad_norm": 1.0,
    "eval_every": 2,
}
WEIGHTS = {
    "lora": ({"r": 4, "alpha": 8, "targets": "all-linear"}, 2e-3),
    "full": (None, 2e-4),
}
RL = {
    "graders": ["similarity"],
    "group_size": 3,
    "max_new_tokens": 8,
    "temperature": 0.9,
    "beta": 0.05,
    "clip": 0.05,
    "update_epochs": 2,
}
ALGORITHMS = {
    "sft": (echo_rows, {}),
    "dpo": (pair_rows, {"beta": 0.1}),
    "kto": (pair_rows, {"beta": 0.1}),
    "orpo": (pair_rows, {"beta": 0.1}),
    "simpo": (pair_rows, {"beta": 2.0, "gamma": 1.0}),
    "reward": (pair_rows, {"center_coefficient": 0.01}),
    "grpo": (echo_rows, RL),
    "rloo": (echo_rows, RL),
    "ppo": (echo_rows, RL),
    "diffusion": (echo_rows, {"reply_length": 8, "eval_draws": 2}),
    "classify": (labelled_rows, {"label_smoothing": 0.1}),
    "distill": (echo_rows, {"beta": 0.5, "temperature": 2.0, "sft_weight": 0.1}),
}


def measure(rig, model, name, weights):
    """Trains and evaluates one job, and returns its figures by their names."""
    (make_rows, settings), (lora, learning_rate) = ALGORITHMS[name], WEIGHTS[weights]
    rows = make_rows(18)
    if name == "distill":
        settings = settings | {"teacher": str(make_model(rig.folder / "teacher", seed=1))}
    run = rig.prepare(
        model,
        rows[:12],
        data={"eval": rig.file(rows[12:])},
        algorithm={"name": name, **settings},
        lora=lora,
        training=TRAINING | {"learning_rate": learning_rate},
        evaluation={"general_text": False},
    ).train()
    remove(run.task.prepared / PROMPTS)  # the report's sample completions are not stored
    report = run.export().evaluate().report
    assert report.error is None, report.error

    sections = {f"step {number}": step for number, step in enumerate(run.metrics, 1)}
    for update in run.updates:
        if isinstance(update, HeldOutMeasured):
            sections[f"held-out at step {update.step}"] = {"loss": update.loss} | update.metrics
    changes = {"loss": report.held_out, "perplexity": report.perplexity} | report.measures
    for when in ("before", "after"):
        sections[f"report {when}"] = {k: getattr(v, when) for k, v in changes.items() if v}
    return {
        f"{section}: {metric}": value
        for section, metrics in sections.items()
        for metric, value in sorted(metrics.items())
        if value is not None and metric not in MACHINE_METRICS
    }


@pytest.mark.parametrize("weights", WEIGHTS)
@pytest.mark.parametrize("name", ALGORITHMS)
def test_a_job_gives_its_stored_figures(rig, tiny, monkeypatch, name, weights):
    replay = replay_completions(monkeypatch, tiny())
    found, path = measure(rig, tiny(), name, weights), STORED / f"{name}-{weights}.json"
    assert replay.is_used or "graders" not in ALGORITHMS[name][1], "The replay was bypassed."
    if os.environ.get("REWRITE_GOLDEN_LOSSES"):
        rounded = {key: float(f"{value:.7g}") for key, value in found.items()}
        path.write_text(json.dumps(rounded, indent=1) + "\n")
    stored = json.loads(path.read_text())
    assert {key: found.get(key) for key in stored} == pytest.approx(stored, **TOLERANCE)
