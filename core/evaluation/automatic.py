"""The report's measures for a job that names no grader, and its caveat when they are poor."""

from collections import Counter
from statistics import median

import numpy as np

from core.evaluation.figures import show_scores
from core.evaluation.held_out import compare_macro_f1, compare_means
from core.graders import Answer
from core.graders.automatic import as_label, compare
from core.spec.evaluation import AUTOMATIC_MEASURES
from core.spec.report import CompletionKind, Report

POOR = 0.5  # A model that is wrong more often than right is of little use.
# Text of up to this many words usually has one right form, or few. Longer text has many.
SHORT_TEXT_WORDS = 12
POOR_EXACT_TEXT = 0.25
POOR_SIMILARITY = 0.15  # Unrelated texts in one language score about 0.1.
_RIGHT = {
    "exact_match": "match their reference exactly",
    "json_equal": "are JSON that equals their reference",
    "right_arguments": "call the right function with the right arguments",
}


def add_automatic(
    report: Report, kind: CompletionKind, old: list[Answer], new: list[Answer], *, imitates: bool
) -> None:
    """Adds the measures of this kind of completion. The loss must be in the report already.

    `imitates` says whether the model was meant to reproduce the references, and not just to
    prefer them.
    """
    before, after = (
        [match.scores if (match := compare(kind, answer)) else {} for answer in side]
        for side in (old, new)
    )
    judged = [at for at, scores in enumerate(after) if scores]
    if not judged:
        return
    report.completion_kind = kind
    show_scores(report, before, after)
    for name in AUTOMATIC_MEASURES[kind]:
        first, second = (np.array([side[at][name] for at in judged]) for side in (before, after))
        report.measures[name] = compare_means(first, second)
    references = [as_label(new[at].reference or "") for at in judged]
    if kind == "labels":
        labels = ([as_label(side[at].text) for at in judged] for side in (old, new))
        report.measures["macro_f1"] = compare_macro_f1(references, *labels)
    loss = report.held_out
    if loss and loss.after < loss.before and (imitates or kind != "text"):
        shortfall = _shortfall(report, kind, references)
        report.caveat = shortfall and f"The held-out loss improved, but {shortfall}"


def _shortfall(report: Report, kind: CompletionKind, references: list[str]) -> str | None:
    """Says how the measures are poor, or returns None if they are not."""
    if kind == "text":
        return _shortfall_of_text(report, references)
    name = AUTOMATIC_MEASURES[kind][-1]
    strictest, right = report.measures[name], _count_right(report, name)
    if strictest.after < POOR or strictest.verdict == "worse":
        return f"only {right}."
    if kind != "labels":
        return None
    counts = Counter(references)
    if len(counts) > 1 and round(strictest.after * strictest.rows) <= max(counts.values()):
        return f"only {right}. Always giving the commonest label would do as well."
    if (f1 := report.measures["macro_f1"].after) < POOR:
        return f"macro F1 is only {f1:.2f}, so the model gets the rarer labels wrong."
    return None


def _shortfall_of_text(report: Report, references: list[str]) -> str | None:
    similarity = report.measures["similarity"]
    advice = "Other wordings may be right too, so read the completions."
    # Scripts without spaces have few words by this count, so their characters are counted too.
    words = median(max(len(text.split()), len(text) / 8) for text in references)
    if words <= SHORT_TEXT_WORDS and report.measures["exact_match"].after < POOR_EXACT_TEXT:
        return f"only {_count_right(report, 'exact_match')}. {advice}"
    if similarity.after < POOR_SIMILARITY or similarity.verdict == "worse":
        return (
            f"the similarity of the completions to their references is only "
            f"{similarity.after:.2f} (before: {similarity.before:.2f}). {advice}"
        )
    return None


def _count_right(report: Report, name: str) -> str:
    change = report.measures[name]
    before, after = (round(share * change.rows) for share in (change.before, change.after))
    return f"{after} of {change.rows} completions {_RIGHT[name]} (before: {before})"
