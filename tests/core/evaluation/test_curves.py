import math
from types import SimpleNamespace

import numpy as np
import pytest

from core.evaluation.curves import next_steps
from core.spec.job import JobSpec
from core.spec.plan import Plan
from core.spec.report import HeldOutLoss, HeldOutMeasure, Report

RL = {"name": "grpo", "graders": ["exact"]}


def read(train, held_out, *, algorithm="sft", rows=10**6, margin=0.02, caveat=None, **training):
    """Returns the findings for a value at each step, and evenly spaced held-out values from 0."""
    multiplier = training.pop("learning_rate_multiplier", 1)  # as a plan does
    training = {"learning_rate": 3e-4, "epochs": 1.0} | training
    spec = JobSpec(model="m", data={"train": "file-1"}, algorithm=algorithm, training=training)
    plan = Plan.model_construct(
        spec=spec, steps=len(train), dtype="float32", rows=SimpleNamespace(train=rows)
    )
    name, report = spec.best_metric, Report.empty()
    metrics = {
        step: {"loss": 0.0, "reward" if spec.sampling else "loss": value}
        for step, value in enumerate(train, 1)
    }
    for at, value in enumerate(held_out[1:], 1):
        metrics[round(at * len(train) / (len(held_out) - 1))][f"eval_{name}"] = value
    if len(held_out):
        change = held_out[-1] - held_out[0]
        verdict = "better" if (change < 0) == (name == "loss") else "worse"
        figure = {"rows": 100, "before": held_out[0], "after": held_out[-1]}
        figure |= {"change_low": change - margin, "change_high": change + margin}
        figure["verdict"] = verdict if abs(change) > margin else "not_shown"
        if name == "loss":
            report.held_out = HeldOutLoss(**figure)
        else:
            report.measures = {name: HeldOutMeasure(**figure)}
    report.caveat = caveat
    return next_steps(plan, report, dict(reversed(metrics.items())), multiplier)


def summary(findings):
    return [(f.code, f.step, {fix.field: fix.value for fix in f.fixes}) for f in findings]


def falling(count, floor=0.5, speed=9):
    return [floor + 2.5 * math.exp(-speed * at / max(count - 1, 1)) for at in range(count)]


@pytest.mark.parametrize("steps", [1, 2, 5, 8, 14, 40, 600])
@pytest.mark.parametrize("noise", [0.05, 0.4])
def test_a_healthy_run_gets_no_alarm(steps, noise):
    random = np.random.default_rng(steps)
    for run in range(60):
        floor = (0.02, 0.5, 2.0)[run % 3]
        train = falling(steps, floor) * random.lognormal(0, noise, steps)
        points = min(steps + 1, (2, 3, 11, 11)[run % 4])
        held_out = falling(points, floor) * random.lognormal(0, 0.005, points)
        assert read(list(train), list(held_out)) == []


@pytest.mark.parametrize("steps", [10, 30, 200])
def test_a_reward_that_levels_off_or_never_moves_gets_no_alarm(steps):
    random = np.random.default_rng(steps)
    for run in range(40):
        level = lambda n, gain=run % 2: 0.8 - gain * 0.2 * np.array(falling(n, 0))  # noqa: E731
        train, held_out = (
            random.binomial(8, level(steps)) / 8,
            random.binomial(100, level(11)) / 100,
        )
        assert read(list(train), list(held_out), algorithm=RL, margin=0.15) == []


def test_a_curve_that_still_falls_is_trained_longer():
    longer = [("still_improving", None, {"training.epochs": 2})]
    assert summary(read(falling(40, speed=1), falling(5, speed=1))) == longer
    assert summary(read(falling(40, speed=1), [])) == longer
    assert read(falling(40, speed=1), [], rows=32) == []  # It has seen those rows before.
    rising = list(np.linspace(0.1, 0.7, 30))
    [finding] = read(rising, rising[::5], algorithm=RL, max_steps=30)
    assert summary([finding]) == [("still_improving", None, {"training.max_steps": 60})]


def test_overfitting_names_the_best_step():
    train, held_out = falling(50, 0.01), [3, 1, 0.8, 0.9, 1.1, 1.2]
    fixes = {"training.max_steps": 20, "training.keep_best.metric": "loss"}
    [finding] = read(train, held_out)
    assert summary([finding]) == [("overfitting", 20, fixes)]
    assert all(fix.quote in finding.message for fix in finding.fixes)
    assert "was kept" in read(train, held_out, keep_best={})[0].message
    assert summary(read(train, [3, 3.5]))[0][:2] == ("overfitting", 0)
    assert read(train, [3, 1, 0.8, 1.1, 0.81, 0.82]) == []


@pytest.mark.parametrize(
    ("train", "held_out", "algorithm"),
    [
        (falling(20) + [7.0] * 20, [3, 7], "sft"),
        ([3, 9, 8, 8.5, 8, 7.5, 8, 7.8, 7.7], [3, 7.7], "sft"),
        ([3, 9], [3, 8], "sft"),
        ([3, 2, None, 2, None, 1], [], "sft"),
        ([0.3] * 10 + [0.7] * 10 + [0.0] * 10, [0.3, 0.7, 0.0], RL),
    ],
    ids=["diverges", "never recovers", "two steps", "overflows", "reward collapses"],
)
def test_a_rate_that_is_too_high_is_lowered(train, held_out, algorithm):
    [(code, _, fixes)] = summary(read(train, held_out, algorithm=algorithm))
    assert (code, fixes) == ("rate_too_high", {"training.learning_rate": 1e-4})


def test_a_job_with_a_multiplier_is_advised_to_change_that():
    # A third of the planned rate, times the spec's 4, would be higher than the rate that failed.
    [(_, _, fixes)] = summary(read([3, 9], [3, 8], learning_rate_multiplier=4))
    assert fixes == {"training.learning_rate_multiplier": 1.3}


def test_poor_completions_get_advice_though_the_curves_are_healthy():
    fixes = {"training.learning_rate": 9e-4, "training.epochs": 2}
    assert summary(read(falling(30), [3, 0.5], caveat="Poor.")) == [("undertrained", None, fixes)]
    flat = read(falling(30), [0, 0, 0], keep_best={"metric": "exact_match"})
    assert summary(flat) == [("flat_metric", None, {"training.keep_best.metric": "loss"})]
