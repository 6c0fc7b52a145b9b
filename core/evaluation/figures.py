"""Turning two models' held-out measures and completions into the report's figures."""

import json

import numpy as np

from core.algorithms.measures import Measures, SequenceScores
from core.evaluation.held_out import compare_losses, compare_means, compare_perplexities
from core.graders import Answer
from core.spec.job import JobSpec
from core.spec.report import HeldOutLoss, Report, ShownAnswer, SideBySide
from core.workspace.shown import shortened

Means = dict[str, np.ndarray]
Scores = dict[str, float]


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
            reference=_shown_reference(after[at]),
            before=_as_shown(before[at]),
            after=_as_shown(after[at]),
        )
        for at in spread(len(after), shown)
    ]


def add_grades(report: Report, spec: JobSpec, old: Means, new: Means) -> None:
    """Adds the graders' weighted sum and each grader's score."""
    for name in new:
        is_penalty = spec.is_lower_better(name)
        report.measures[name] = compare_means(old[name], new[name], is_penalty=is_penalty)
    before, after = (
        [dict(zip(side, map(float, row), strict=True)) for row in zip(*side.values(), strict=True)]
        for side in (old, new)
    )
    show_scores(report, before, after)


def show_scores(report: Report, before: list[Scores], after: list[Scores]) -> None:
    """Gives the completions that are shown their scores, out of those of all completions."""
    for pair, at in zip(report.answers, spread(len(after), len(report.answers)), strict=True):
        pair.before.scores |= before[at]
        pair.after.scores |= after[at]


def _shown_reference(answer: Answer) -> str | None:
    calls = [json.dumps(call, ensure_ascii=False) for call in answer.reference_calls]
    if calls:
        return shortened("\n".join(filter(None, [answer.reference, *calls])))
    return answer.reference and shortened(answer.reference)


def spread(count: int, most: int) -> list[int]:
    """Picks rows at even distances, since a file may be sorted. Their scores play no part."""
    shown = min(count, most)
    return [at * count // shown for at in range(shown)]


def _as_shown(answer: Answer) -> ShownAnswer:
    text = answer.transcript or answer.completion
    return ShownAnswer(text=shortened(text), stopped=answer.finished, scores={})
