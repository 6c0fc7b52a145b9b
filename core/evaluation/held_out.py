"""Held-out loss before and after, with a paired bootstrap interval, and the verdict."""

from typing import Literal

import numpy as np

from core.spec.report import HeldOutLoss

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


def verdict(loss: HeldOutLoss | None) -> Literal["better", "worse", "not_shown"]:
    if loss is None or loss.rows < MIN_ROWS_FOR_VERDICT or loss.change_low <= 0 <= loss.change_high:
        return "not_shown"
    return "better" if loss.change_high < 0 else "worse"
