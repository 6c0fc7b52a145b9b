"""Held-out measures before and after, with a paired bootstrap interval, and the verdict."""

from typing import Literal

import numpy as np

from core.spec.report import HeldOutLoss, HeldOutMeasure

RESAMPLES = 2000
# With fewer examples a bootstrap interval is far too narrow to be trusted.
MIN_ROWS_FOR_VERDICT = 8


def compare(before: np.ndarray, after: np.ndarray, tokens: np.ndarray) -> HeldOutLoss:
    """`before` and `after` hold each example's summed loss; `tokens`, its trained tokens."""
    generator, change = np.random.default_rng(0), after - before
    draws = (generator.integers(len(tokens), size=len(tokens)) for _ in range(RESAMPLES))
    changes = [change[rows].sum() / tokens[rows].sum() for rows in draws]
    low, high = np.percentile(changes, [2.5, 97.5])
    return HeldOutLoss(
        rows=len(tokens),
        before=before.sum() / tokens.sum(),
        after=after.sum() / tokens.sum(),
        change_low=low,
        change_high=high,
    )


def compare_means(before: np.ndarray, after: np.ndarray) -> HeldOutMeasure:
    return HeldOutMeasure(**dict(compare(before, after, np.ones(len(before)))))


def verdict(
    loss: HeldOutLoss | None, reward: HeldOutMeasure | None = None
) -> Literal["better", "worse", "not_shown"]:
    """By the loss or, where there is none, by the reward."""
    change = loss or reward
    if change is None or change.rows < MIN_ROWS_FOR_VERDICT:
        return "not_shown"
    if change.change_low <= 0 <= change.change_high:
        return "not_shown"
    return "better" if (change.change_high < 0) == (change is loss) else "worse"
