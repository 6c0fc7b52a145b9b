"""Prints a classifier's labels: those of its plan, and their figures in its report."""

from typing import TYPE_CHECKING

from tunery.commands import tables
from tunery.commands.output import say

if TYPE_CHECKING:
    from tunery.types import Plan, Report

SHOWN_LABELS = 10


def labels_of(plan: "Plan") -> str | None:
    """Returns the number of labels, and the first few with their numbers of training rows."""
    known = [label for label in plan.labels if label.id is not None]
    shown = [f"{label.name} ({label.train or label.eval:,})" for label in known[:SHOWN_LABELS]]
    more = ", …" if len(known) > len(shown) else ""
    return f"{len(known):,}: {', '.join(shown)}{more}" if known else None


def show_label_results(report: "Report") -> None:
    """Prints the labels that have the lowest F1."""
    if not report.labels:
        return
    say()
    tables.table(
        ["LABEL", "ROWS", "PRECISION", "RECALL", "F1", "MISTAKEN FOR"],
        (
            [
                *(label.name, label.rows),
                *(f"{share:.2f}" for share in (label.precision, label.recall, label.f1)),
                label.mistaken_for,
            ]
            for label in report.labels[:SHOWN_LABELS]
        ),
    )
    if len(report.labels) > SHOWN_LABELS:
        say(f"These have the lowest F1 of {len(report.labels):,} labels. --json gives all.")
