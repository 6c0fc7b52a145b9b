"""Reads a finished job's curves, and says what to try next. It imports no torch.

A finding needs a change that is large both for the run and against the curve's own noise, since
a false alarm costs its reader another run.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any, Self

from core.fixes import Proposal, fixes_of, propose
from core.spec.plan import Plan
from core.spec.report import Change, NextStep, Report

Metrics = Mapping[int, Mapping[str, Any]]  # what each step reported, by step

STANDARD_ERRORS = 4
FEWEST_STEPS = 6  # A shorter training curve shows too little of its noise.
SETBACK = 0.3  # a rise of the training curve by this share of its level is not an ordinary bump
# Overfitting must cost this share of the best value, and this share of the starting value.
OVERFIT_OF_BEST, OVERFIT_OF_START = 0.05, 0.02
# A run is still improving if its last stretch gains at this share of the run's average pace.
LATE_PACE = 0.15
RATE_FACTOR = 3


@dataclass(frozen=True)
class TrainingCurve:
    """The training loss, or in RL the negative reward, as the medians of about ten windows."""

    steps: list[int]  # where each window starts
    levels: list[float]
    first: float
    noise: float  # the standard deviation of one step
    error: float  # the standard error of the difference between two windows

    @classmethod
    def of(cls, values: dict[int, float]) -> Self | None:
        steps, series = list(values), list(values.values())
        if len(series) < FEWEST_STEPS:
            return None
        count = min(len(series) // 3, 10)
        windows = list(pairwise(len(series) * n // count for n in range(count + 1)))
        # For normal noise, the mean distance between neighbours is 1.13 standard deviations, and a
        # median varies 1.25 times as much as a mean.
        noise = fmean(abs(b - a) for a, b in pairwise(series)) / 1.13
        return cls(
            steps=[steps[start] for start, _ in windows],
            levels=[median(series[start:end]) for start, end in windows],
            first=series[0],
            noise=noise,
            error=1.25 * noise * math.sqrt(2 * count / len(series)),
        )

    def level_at(self, step: int) -> float:
        earlier = [level for at, level in zip(self.steps, self.levels, strict=True) if at <= step]
        return earlier[-1] if earlier else self.first

    def setback(self, start: float) -> int | None:
        """Returns the step at which the curve first rose far above `start` or an earlier level."""
        scale = SETBACK * max(abs(self.first), abs(self.levels[0]), abs(min(self.levels)))
        for at, level in enumerate(self.levels):
            above_best = level - min(self.levels[: at + 1])
            if above_best > max(scale, STANDARD_ERRORS * self.error):
                return self.steps[at]
            if level - start > max(scale, STANDARD_ERRORS * self.noise):
                return self.steps[at]
        return None


def next_steps(plan: Plan, report: Report, metrics: Metrics, multiplier: float) -> list[NextStep]:
    """Returns what to try next, or nothing if the run looks healthy.

    `multiplier` is the submitted spec's, which the plan has folded into its learning rate.
    """
    if not (plan.spec.trains and metrics):
        return []
    run = _Run(plan, report, dict(sorted(metrics.items())), multiplier)
    found = run.rate_too_high() or run.overfitting() or run.still_improving() or run.undertrained()
    return [each for each in (run.flat_metric(), found) if each]


class _Run:
    """One job's curves. Each is signed so that lower is better."""

    def __init__(self, plan: Plan, report: Report, metrics: Metrics, multiplier: float) -> None:
        spec, self._multiplier = plan.spec, multiplier
        self._plan, self._report, self._training = plan, report, spec.training
        self._last_step, self._is_rl = max(metrics), spec.sampling is not None
        self._skipped = [step for step, row in metrics.items() if row.get("loss", 0) is None]
        own = _series(metrics, "reward", -1) if self._is_rl else _series(metrics, "loss", 1)
        self._train = TrainingCurve.of(own)

        name = self._name = spec.best_metric
        self._sign = 1 if spec.is_lower_better(name) else -1
        self._change: Change | None = (
            report.held_out if name == "loss" else report.measures.get(name)
        )
        self._verdict = self._change.verdict if self._change else None
        self._held_out = _series(metrics, f"eval_{name}", self._sign)
        # Steps have no row for the start, so that comes from the report.
        if self._change:
            self._held_out = {0: self._sign * self._change.before} | self._held_out
            self._held_out.setdefault(self._last_step, self._sign * self._change.after)

    def rate_too_high(self) -> NextStep | None:
        train, step = self._train, None
        if len(self._skipped) > 1 and self._plan.dtype != "float16":
            step, evidence = self._skipped[0], f"The loss overflowed in {len(self._skipped)} steps"
        elif train and (step := train.setback(self._start(train))) and self._setback_counts(train):
            what = "reward fell" if self._is_rl else "training loss rose"
            evidence = f"The {what} sharply near step {step}"
        elif self._verdict == "worse" and not self._has_fitted():
            step = None
            evidence = f"The held-out {self._name} got worse, with no clear gain in training"
        else:
            return None
        message = f"{evidence}, so the learning rate is probably too high. Set "
        return _finding("rate_too_high", message + self._rate(1 / RATE_FACTOR) + ".", step)

    def overfitting(self) -> NextStep | None:
        curve = self._held_out
        if len(curve) < 2:
            return None
        best = min(curve, key=curve.__getitem__)
        later = [value for step, value in curve.items() if step > best]
        if not later or (best == 0 and self._verdict != "worse"):
            return None
        start = next(iter(curve.values()))
        least = max(OVERFIT_OF_BEST * abs(curve[best]), OVERFIT_OF_START * abs(start))
        least = max(least, 1.5 * self._held_out_noise())  # The best of many is lucky as well.
        # The last two measurements must both be worse. One alone must be twice as bad.
        rise = later[-1] - curve[best]
        if rise <= 2 * least and (len(later) < 2 or min(later[-2:]) - curve[best] <= least):
            return None
        train = self._train
        if train and train.levels[-1] > train.level_at(best) + train.error:
            return None
        shown = f"{self._sign * curve[best]:.3g}", f"{self._sign * later[-1]:.3g}"
        message = (
            f"The model overfits from step {best}: the held-out {self._name} was {shown[0]} there, "
            f"and {shown[1]} at the end. "
        )
        return _finding("overfitting", message + self._against_overfitting(best), best)

    def still_improving(self) -> NextStep | None:
        curve, last = self._held_out, self._last_step
        if last < self._plan.steps or self._is_solved():
            return None
        late = [step for step in curve if 0.4 * last <= step <= 0.8 * last]
        if late and last in curve:
            since = min(late, key=lambda step: abs(step - 2 * last / 3))
            gain, total = curve[since] - curve[last], max(curve.values()) - curve[last]
            least = max(LATE_PACE * total * (1 - since / last), self._held_out_noise())
            has_turned = curve[last] - min(curve.values()) > gain / 4
            if self._verdict != "better" or gain <= least or has_turned:
                return None
            evidence = (
                f"The held-out {self._name} was still improving, from "
                f"{self._sign * curve[since]:.3g} at step {since} to "
                f"{self._sign * curve[last]:.3g} at the end."
            )
        elif self._improves_on_new_rows():
            what = "reward" if self._is_rl else "training loss"
            evidence = f"The {what} was still improving at the end."
        else:
            return None
        message = f"{evidence} To train longer, set " + self._longer() + "."
        return _finding("still_improving", message)

    def undertrained(self) -> NextStep | None:
        if not self._report.caveat or self._last_step < self._plan.steps:
            return None
        message = "The curves show no fault, but the results are still poor. Set "
        message = message + self._rate(RATE_FACTOR) + ", or set " + self._longer()
        return _finding("undertrained", message + ". If neither helps, add rows.")

    def flat_metric(self) -> NextStep | None:
        values = [value for step, value in self._held_out.items() if step]
        is_flat = len(values) > 1 and len(set(values)) == 1
        if not (is_flat and self._plan.spec.best_needs_completions) or self._verdict == "better":
            return None
        message = (
            f"The held-out {self._name} was the same at every measurement, so the first checkpoint "
            "was kept. To choose by a finer metric, set "
        )
        finer = _setting("training.keep_best.metric", "reward" if self._is_rl else "loss")
        return _finding("flat_metric", message + finer + ".")

    def _start(self, train: TrainingCurve) -> float:
        """Returns the untrained model's level. The first batch alone may have been an easy one."""
        own = self._report.measures.get("reward") if self._is_rl else self._report.held_out
        return max(train.first, -own.before if self._is_rl else own.before) if own else train.first

    def _setback_counts(self, train: TrainingCurve) -> bool:
        """Whether a setback is more than bad luck, which a short or a sampled curve often has."""
        if self._verdict != "better":
            return True
        if self._is_rl:
            return train.levels[-1] - min(train.levels) > STANDARD_ERRORS * train.error
        return len(train.levels) > 3

    def _has_fitted(self) -> bool:
        """Whether the model got clearly better on the rows that it trained on."""
        train = self._train
        if train is None:
            return False
        gain = max(train.first - train.noise, train.levels[0]) - train.levels[-1]
        return gain > 2 * train.error

    def _held_out_noise(self) -> float:
        """Returns a change that the held-out curve can make by chance."""
        values = list(self._held_out.values())
        moves = [b - a for a, b in pairwise(values)]
        turns = [min(abs(a), abs(b)) for a, b in pairwise(moves) if a * b < 0]
        # One turn is the shape of overfitting. Several are noise.
        zigzag = 2 * fmean(turns) if len(turns) > 1 else 0.0
        if self._name == "loss" or self._change is None:
            return zigzag
        return max(zigzag, (self._change.change_high - self._change.change_low) / 2)

    def _improves_on_new_rows(self) -> bool:
        """Whether the training curve still falls, on rows that the model has not yet seen."""
        train, are_rows_new = self._train, not self._plan.repeats_rows
        if not (train and len(train.levels) > 3 and (are_rows_new or self._is_rl)):
            return False
        if self._verdict not in ("better", None):
            return False
        fifth = -(-len(train.levels) // 5)
        end = fmean(train.levels[-fifth:])
        gain = fmean(train.levels[-3 * fifth : -fifth][:fifth]) - end
        least = STANDARD_ERRORS * train.error / math.sqrt(fifth)
        return gain > max(least, LATE_PACE / 2 * (max(train.first, *train.levels) - end))

    def _is_solved(self) -> bool:
        names = ("exact_match", "json_equal", "right_arguments", "macro_f1")
        return any(m.after == 1 for name, m in self._report.measures.items() if name in names)

    def _against_overfitting(self, best: int) -> Proposal:
        if best == 0:
            advice = "Check that the held-out rows are like the training rows, or set "
            return advice + self._rate(1 / RATE_FACTOR) + "."
        shorter = _setting("training.max_steps", best)
        if self._training.keep_best:
            return "The best checkpoint was kept. To save time, set " + shorter + "."
        kept = _setting("training.keep_best.metric", self._name)
        advice = "To stop there, set " + shorter + ". To export the best checkpoint by this metric"
        return advice + ", set " + kept + "."

    def _rate(self, factor: float) -> Proposal:
        assert self._training.learning_rate
        field, value = "training.learning_rate", self._training.learning_rate
        if self._multiplier != 1:  # It would also multiply a rate that is proposed here.
            field, value = "training.learning_rate_multiplier", self._multiplier
        return _setting(field, float(f"{value * factor:.2g}"))

    def _longer(self) -> Proposal:
        if self._training.max_steps or self._training.epochs == "auto":
            return _setting("training.max_steps", 2 * self._plan.steps)
        epochs = 2 * self._training.epochs
        return _setting("training.epochs", int(epochs) if epochs % 1 == 0 else epochs)


def _series(metrics: Metrics, name: str, sign: int) -> dict[int, float]:
    return {step: sign * row[name] for step, row in metrics.items() if row.get(name) is not None}


def _setting(field: str, value: float | str) -> Proposal:
    return propose(field, value, f'"{field}": {json.dumps(value)}')


def _finding(code: Any, message: str, step: int | None = None) -> NextStep:
    return NextStep(code=code, message=message, step=step, fixes=fixes_of([message]))
