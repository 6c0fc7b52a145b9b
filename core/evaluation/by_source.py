"""The report's figures for each source of a data mix, since a mean can hide one that got worse."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from core.algorithms.measures import Measures
from core.data.mix import measured_sources, source_of_rows
from core.evaluation import figures
from core.evaluation.automatic import add_automatic
from core.evaluation.labels import add_labels
from core.graders import Answer
from core.spec.plan import Plan
from core.spec.report import Report, SourceFigures


class BySource:
    """Adds each source's figures to a report. If the data is no list, it does nothing."""

    def __init__(self, plan: Plan, report: Report) -> None:
        self._plan, self._report, self._sources = plan, report, measured_sources(plan)
        report.sources = report.sources or [SourceFigures(name=s.name) for s in self._sources]

    def add_measures(self, before: Measures, after: Measures, rows: np.ndarray) -> None:
        for at, own in self._examples_of_each(rows):
            with self._report_of(at) as part:
                old, new = _only(before, own), _only(after, own)
                figures.add_measures(part, old, new, rows[own])
                if new.labels:  # A source's macro F1 is no part of the whole one.
                    add_labels(part, old, new)

    def add_grades(self, old: figures.Means, new: figures.Means, rows: np.ndarray) -> None:
        for at, own in self._examples_of_each(rows):
            with self._report_of(at) as part:
                figures.add_grades(part, self._plan.spec, _means(old, own), _means(new, own))

    def add_completions(self, old: list[Answer], new: list[Answer], rows: np.ndarray) -> None:
        """Adds the measures that suit each source's completions, and names those shown."""
        if not self._sources:
            return
        for at, own in self._examples_of_each(rows):
            if kind := self._sources[at].completion_kind:
                sides = ([side[example] for example in own] for side in (old, new))
                with self._report_of(at) as part:
                    add_automatic(part, kind, *sides, imitates=False)
        shown = rows[figures.spread(len(new), len(self._report.answers))]
        for pair, at in zip(self._report.answers, source_of_rows(self._plan, shown), strict=True):
            pair.source_name = self._sources[at].name

    def cautions(self) -> Iterator[str]:
        """Yields a note for each source that got worse by the figure that gives the verdict."""
        name = self._report.decided_by
        for source in self._report.sources if name and len(self._sources) > 1 else []:
            figure = source.held_out if name == "loss" else source.measures.get(str(name))
            if figure and figure.verdict == "worse":
                yield (
                    f"On the source {source.name}, {name} got worse: from {figure.before:.3g} to "
                    f"{figure.after:.3g}."
                )

    def _examples_of_each(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        source_of = source_of_rows(self._plan, rows)
        for at in range(len(self._sources)):
            if len(own := np.flatnonzero(source_of == at)):
                yield at, own

    @contextmanager
    def _report_of(self, at: int) -> Iterator[Report]:
        """Yields an empty report, whose figures then become those of one source."""
        part, source = Report.empty(), self._report.sources[at]
        yield part
        source.held_out = part.held_out or source.held_out
        source.measures |= part.measures


def _means(means: figures.Means, examples: np.ndarray) -> figures.Means:
    return {name: values[examples] for name, values in means.items()}


def _only(measures: Measures, examples: np.ndarray) -> Measures:
    loss, tokens = (None if v is None else v[examples] for v in (measures.loss, measures.tokens))
    means = _means(measures.means, examples)
    if measures.labels is None:
        return Measures(loss, tokens, means=means)
    wanted, chosen = ([labels[at] for at in examples] for labels in measures.labels)
    return Measures(loss, tokens, means=means, labels=(wanted, chosen))
