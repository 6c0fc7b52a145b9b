"""Comparing two models on the same examples, with a paired bootstrap interval and a verdict."""

import math
from collections.abc import Callable
from statistics import NormalDist

import numpy as np

from core.spec.report import Change, HeldOutLoss, HeldOutMeasure, Verdict

RESAMPLES = 2000
# With fewer rows, a bootstrap sees too little of the spread to be trusted.
MIN_ROWS_FOR_VERDICT = 8
_DRAWS_AT_ONCE = 2**20
_Z = NormalDist().inv_cdf(0.975)


def compare_losses(
    before: np.ndarray,
    after: np.ndarray,
    items: np.ndarray | None = None,
    groups: np.ndarray | None = None,
) -> HeldOutLoss:
    """Compares examples' losses, each a sum over its `items`. A group is resampled as a whole."""
    return HeldOutLoss(**dict(_compare(before, after, items, groups, lower_is_better=True)))


def compare_perplexities(
    before: np.ndarray, after: np.ndarray, tokens: np.ndarray, groups: np.ndarray | None = None
) -> HeldOutLoss:
    change = _compare(before, after, tokens, groups, lower_is_better=True, shown_as=_exp)
    return HeldOutLoss(**dict(change))


def compare_means(
    before: np.ndarray,
    after: np.ndarray,
    groups: np.ndarray | None = None,
    *,
    is_penalty: bool = False,
) -> HeldOutMeasure:
    return HeldOutMeasure(**dict(_compare(before, after, None, groups, lower_is_better=is_penalty)))


def compare_macro_f1(references: list[str], before: list[str], after: list[str]) -> HeldOutMeasure:
    """Compares the mean F1 of the references' labels. Any other text is a miss, and no class."""
    numbers = {label: number for number, label in enumerate(dict.fromkeys(references))}
    other, count = len(numbers), len(references)
    wanted, *sides = (
        np.array([numbers.get(label, other) for label in labels])
        for labels in (references, before, after)
    )

    def macro_f1(given: np.ndarray, rows: np.ndarray) -> float:
        truth, given = wanted[rows], given[rows]
        actual, said, hits = (
            np.bincount(each, minlength=other + 1) for each in (truth, given, truth[truth == given])
        )
        present = actual > 0
        return float(np.mean(2 * hits[present] / (actual + said)[present]))

    generator = np.random.default_rng(0)
    draws = (generator.integers(count, size=count) for _ in range(RESAMPLES))
    changes = np.array([macro_f1(sides[1], rows) - macro_f1(sides[0], rows) for rows in draws])
    ends = np.array([macro_f1(side, np.arange(count)) for side in sides])
    return HeldOutMeasure(**dict(_change(ends, changes, count, count, lower_is_better=False)))


def _compare(
    before: np.ndarray,
    after: np.ndarray,
    items: np.ndarray | None,
    groups: np.ndarray | None,
    *,
    lower_is_better: bool,
    shown_as: Callable[[np.ndarray], np.ndarray] = lambda means: means,
) -> Change:
    items = np.ones(len(before)) if items is None else items
    group_of = np.arange(len(before)) if groups is None else np.unique_inverse(groups)[1]
    sums = np.stack([np.bincount(group_of, values) for values in (before, after, items)])
    resampled = _resampled_totals(sums)
    old, new = shown_as(resampled[:2] / resampled[2])
    ends = shown_as(sums[:2].sum(axis=1) / sums[2].sum())
    return _change(ends, new - old, len(before), sums.shape[1], lower_is_better=lower_is_better)


def _change(
    ends: np.ndarray, resampled: np.ndarray, rows: int, count: int, *, lower_is_better: bool
) -> Change:
    """Returns the interval and the verdict, from the changes in resamples of `count` groups."""
    tail = _tail(count)
    low, high = np.quantile(resampled, [tail, 1 - tail])
    verdict: Verdict = "not_shown"
    if count >= MIN_ROWS_FOR_VERDICT and not low <= 0 <= high:
        verdict = "better" if (high < 0) == lower_is_better else "worse"
    old, new = ends
    return Change(
        rows=rows, before=old, after=new, change_low=low, change_high=high, verdict=verdict
    )


def _resampled_totals(sums: np.ndarray) -> np.ndarray:
    """Resamples the groups of [figures, groups], and returns the totals as [figures, resamples]."""
    generator, count = np.random.default_rng(0), sums.shape[1]
    at_once = max(_DRAWS_AT_ONCE // count, 1)
    sizes = [min(at_once, RESAMPLES - done) for done in range(0, RESAMPLES, at_once)]
    draws = (generator.integers(count, size=(size, count)) for size in sizes)
    return np.hstack([[figure[rows].sum(axis=1) for figure in sums] for rows in draws])


def _tail(count: int) -> float:
    """Returns the share of resamples to leave out at each end.

    At 2.5% the interval is too narrow for a small sample. Hesterberg's expanded percentile interval
    widens it as Student's t would.
    """
    if count < 2:
        return 0.0
    freedom = count - 1
    t = _Z + (_Z**3 + _Z) / (4 * freedom) + (5 * _Z**5 + 16 * _Z**3 + 3 * _Z) / (96 * freedom**2)
    return NormalDist().cdf(-t * math.sqrt(count / freedom))


def _exp(losses: np.ndarray) -> np.ndarray:
    return np.exp(np.minimum(losses, 700))  # JSON has no infinity
