"""Turning two models' held-out measures and completions into the report's figures."""

import numpy as np

from core.algorithms.measures import Measures, SequenceScores
from core.evaluation.held_out import compare_losses, compare_means, compare_perplexities
from core.graders import Answer
from core.spec.graders import Grader
from core.spec.report import HeldOutLoss, Report, ShownAnswer, SideBySide
from core.workspace.shown import shortened

Means = dict[str, np.ndarray]


def add_measures(report: Report, before: Measures, after: Measures, rows: np.ndarray) -> None:
    """Adds the algorithm's loss and its other measures. `rows` is each example's row in the data.

    A loss per token is divided by the tokens of `after` on both sides, so that models with
    different tokenizers are compared on the likelihood of the same text.
    """
    assert before.loss is not None and after.loss is not None
    # The pairs of one ranking, or the two sides of a pair, are not independent of each other.
    groups = rows if after.tokens is None else None
    report.held_out = compare_losses(before.loss, after.loss, after.tokens, groups)
    if after.tokens is not None:
        report.perplexity = compare_perplexities(before.loss, after.loss, after.tokens)
    for name in after.means:
        report.measures[name] = compare_means(before.means[name], after.means[name], groups)


def perplexity(
    before: SequenceScores, after: SequenceScores, wanted: np.ndarray, rows: np.ndarray
) -> HeldOutLoss:
    """Compares the perplexity of the `wanted` sequences."""
    old, new = -before.values[wanted], -after.values[wanted]
    return compare_perplexities(old, new, after.tokens[wanted], rows[after.example[wanted]])


def token_loss(before: SequenceScores, after: SequenceScores) -> HeldOutLoss:
    """Compares the loss per token."""
    old, new = (side.per_example(-side.values) for side in (before, after))
    return compare_losses(old, new, after.per_example(after.tokens))


def add_answers(report: Report, before: list[Answer], after: list[Answer], shown: int) -> None:
    """Adds the share of completions that stopped by themselves, and shows some side by side."""
    stops = (np.array([answer.finished for answer in side], float) for side in (before, after))
    report.measures["stopped"] = compare_means(next(stops), next(stops))
    report.answers = [
        SideBySide(
            line=after[at].line or 0,
            prompt=shortened(after[at].messages[-1]["content"]),
            reference=after[at].reference and shortened(after[at].reference or ""),
            before=_as_shown(before[at]),
            after=_as_shown(after[at]),
        )
        for at in _spread(len(after), shown)
    ]


def add_grades(report: Report, total: str, graders: list[Grader], old: Means, new: Means) -> None:
    """Adds the graders' weighted sum, named `total`, and each grader's score, as `total/NAME`."""
    penalties = {f"{total}/{grader.label}" for grader in graders if grader.weight < 0}
    for name in new:
        report.measures[name] = compare_means(old[name], new[name], is_penalty=name in penalties)
    shown = _spread(len(new[total]), len(report.answers))
    for pair, at in zip(report.answers, shown, strict=True):
        pair.before.scores |= {name: float(scores[at]) for name, scores in old.items()}
        pair.after.scores |= {name: float(scores[at]) for name, scores in new.items()}


def _spread(count: int, most: int) -> list[int]:
    """Picks rows at even distances, since a file may be sorted. Their scores play no part."""
    shown = min(count, most)
    return [at * count // shown for at in range(shown)]


def _as_shown(answer: Answer) -> ShownAnswer:
    return ShownAnswer(text=shortened(answer.completion), stopped=answer.finished, scores={})
