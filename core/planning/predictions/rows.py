"""Reads, checks and tokenises every row of a `predict` job, in memory that does not grow."""

import os
from collections import Counter
from collections.abc import Iterator
from itertools import tee
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from core.data.example import BadRow, Example, Row, SkippedRow
from core.data.images.encoding import too_many_image_tokens
from core.data.mix import MixedSource, joint_sha256, sources_of
from core.data.planned_rows import PLANNED_ROWS, PlannedRow
from core.data.prepare import TO_SKIP_BAD_ROWS, in_batches
from core.data.prompts import PromptEncoder, WithoutPrefills, reference_message
from core.data.shapes import to_examples
from core.data.shapes.faults import listed
from core.data.shapes.names import fold, is_bookkeeping
from core.data.tally import PREVIEW_ROWS, Tally
from core.data.template import RowError
from core.data.tokens import Encoded, Encoder, LeftOut, tokenize
from core.errors import TuneryError
from core.planning.draft import Draft
from core.planning.grading import GraderTrials
from core.protocol.predictions import as_line, as_text
from core.spec.data_summary import DataSummary, Lengths, SourceSummary
from core.spec.predictions import AddedColumns
from core.spec.vocabulary import Vocabulary

MOST_COLUMNS = 10_000  # A spreadsheet holds 16,384.


class RowPass:
    """Writes each row to the plan's folder, with its prompt or with the reason why it has none."""

    def __init__(self, draft: Draft, vocabulary: Vocabulary, trials: GraderTrials, room: int):
        """`room` is how many tokens a prompt must leave for its completion."""
        assert draft.spec.data
        self._draft, self._data, self._trials = draft, draft.spec.data, trials
        max_length = draft.spec.training.max_length
        self._most_tokens = max_length - room
        encoder = Encoder(draft.tokenizer, vocabulary, max_length, draft.images)
        self._encoder = WithoutPrefills(
            PromptEncoder(draft.tokenizer, encoder, "predict", self._most_tokens, lambda _: None)
        )
        self._tally = Tally(draft.tokenizer, draft.images)
        self._lengths: Counter[int] = Counter()
        self._columns: set[str] = set()
        self._unseen: dict[str, None] = {}  # the columns that reach no prompt, in their order
        self._answered = self._ungraded = 0
        self._why_ungraded = ""
        self._source: MixedSource  # the one that is being read
        self.reference_lengths: Counter[int] = Counter()
        self.written_bytes = 0

    def run(self) -> DataSummary:
        data, task = self._data, self._draft.task
        with (task.output / PLANNED_ROWS if task.output else Path(os.devnull)).open("wb") as to:
            read = [self._write(source, to) for source in sources_of(data, "eval")]
        self._check_usable()
        self._warn()
        summary = self._tally.summary
        summary.data_sha256["eval"] = joint_sha256([each.sha256 for each in read])
        summary.rejections = self._tally.rejections
        summary.sources = read if data.listed("eval") else []
        summary.rows.used = summary.rows.eval = self._answered
        summary.rows.read = self._answered + summary.rows.rejected
        summary.tokens.total = sum(length * rows for length, rows in self._lengths.items())
        lengths, weights = list(self._lengths), list(self._lengths.values())
        found = np.percentile(lengths, [50, 90, 99, 100], weights=weights, method="inverted_cdf")
        summary.lengths = Lengths(**dict(zip(Lengths.model_fields, found, strict=True)))
        return summary

    def added_columns(self) -> AddedColumns:
        """Returns names for the job's own columns that no row has, in any spelling."""
        taken, chosen = set(map(fold, self._columns)), {}
        for usual, name in AddedColumns():
            while fold(name) in taken:
                name = f"model_{name}"
            chosen[usual] = name
            if name != usual:
                self._draft.note(
                    f"The data has a column '{usual}', which stays as it is. The job's own is "
                    f"named '{name}'."
                )
        return AddedColumns(**chosen)

    def _write(self, source: MixedSource, to: BinaryIO) -> SourceSummary:
        """Writes the rows of one source, and returns its figures."""
        found = SourceSummary(source="eval", name=source.name or source.param, weight=1)
        self._tally.begin_source(source.name, 1)
        self._source = source
        with source.blamed():
            opened = source.open(self._draft.task, self._draft.note)
            for row in self._planned(source, opened.rows):
                self.written_bytes += to.write(as_line(vars(row)))
                found.read += 1
                found.rejected += row.error is not None
        found.examples = found.eval = found.read - found.rejected
        found.sha256 = opened.sha256
        return found

    def _planned(self, source: MixedSource, rows: Iterator[Row | BadRow]) -> Iterator[PlannedRow]:
        rows, originals = tee(rows)  # A row that cannot be answered keeps its columns too.
        summary = self._tally.summary
        examples = source.marked(self._examples(source, rows))
        for batch in map(self._draft.images.admit, in_batches(examples)):
            summary.shapes = sorted({*summary.shapes, *(e.shape for e in _usable(batch))})
            self._count_references(batch)
            for example, encoded in zip(batch, self._encode(batch), strict=True):
                original = next(originals)
                columns = original.fields if isinstance(original, Row) else {}
                self._note_columns(columns)
                if isinstance(example, Example) and isinstance(encoded, Encoded):
                    yield self._with_prompt(example, encoded, columns)
                else:
                    assert not isinstance(encoded, Encoded)
                    yield self._refused(encoded, columns)

    def _examples(
        self, source: MixedSource, rows: Iterator[Row | BadRow]
    ) -> Iterator[Example | BadRow]:
        note, takes_images = source.naming(self._draft.note), self._draft.images.takes_images
        return to_examples(
            rows, source.settings, note, needs_completions=False, takes_images=takes_images
        )

    def _encode(self, batch: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        return self._encoder.encode(batch)

    def _with_prompt(
        self, example: Example, encoded: Encoded, columns: dict[str, Any]
    ) -> PlannedRow:
        if not encoded.examples:
            reason = (
                f"Its prompt is longer than {self._most_tokens} tokens, which leaves no room for a "
                "completion within training.max_length or the model's context. Shorten it."
            )
            if example.images:
                reason += too_many_image_tokens()
            return self._refused(LeftOut(example.line, reason), columns)
        [[prompt]] = encoded.examples
        self._answered += 1
        self._lengths[len(prompt.ids)] += 1
        self._unseen |= {piece.path[0]: None for piece in example.unused if len(piece.path) == 1}
        if self._answered <= PREVIEW_ROWS:
            self._tally.use(encoded)
        else:
            self._tally.count_images(encoded)
        about = {name: value for name, value in prompt.about.items() if name != "columns"}
        is_graded = self._can_grade(prompt.about)
        paths = {path: key for key, file in example.images.items() for path in file.paths}
        return PlannedRow(columns, None, prompt.ids, about, is_graded, prompt.images, paths)

    def _refused(self, row: BadRow | LeftOut, columns: dict[str, Any]) -> PlannedRow:
        source = self._source
        if source.settings.on_bad_row == "fail" and not isinstance(row, LeftOut | SkippedRow):
            raise TuneryError(
                f"Row at line {row.line}: "
                + row.reason
                + TO_SKIP_BAD_ROWS
                + " They then appear in the predictions with their reason.",
                code="invalid_row",
            )
        self._tally.reject("eval", row.line, source.with_own_fixes(row.reason))
        where = f" of {source.name}" if source.name else ""
        return PlannedRow(columns, error=f"Line {row.line}{where}: {row.reason}")

    def _can_grade(self, about: dict[str, Any]) -> bool:
        if not self._draft.spec.evaluation.graders:
            return False
        try:
            self._trials.check(about)
        except RowError as error:
            self._ungraded += 1
            self._why_ungraded = self._why_ungraded or f"Line {about['line']}: {error}"
            return False
        return True

    def _count_references(self, batch: list[Example | BadRow]) -> None:
        texts = [
            message.get("reasoning_content", "")
            + message["content"]
            + as_text(message.get("tool_calls"))
            for message in filter(None, map(reference_message, _usable(batch)))
        ]
        self.reference_lengths.update(map(len, tokenize(self._draft.tokenizer, texts)))

    def _note_columns(self, columns: dict[str, Any]) -> None:
        self._columns.update(columns)
        if len(self._columns) > MOST_COLUMNS:
            raise TuneryError(
                f"The rows have more than {MOST_COLUMNS:,} different columns, which is the limit. "
                "Move the keys that differ from row to row into one column.",
                code="invalid_data",
            )

    def _check_usable(self) -> None:
        if not self._answered:
            why = " ".join(f"Line {r.lines[0]}: {r.reason}" for r in self._tally.rejections[:3])
            message = f"No row can be answered. {why or 'The data has no rows.'}"
            raise TuneryError(message, code="no_usable_rows", param="data.eval")
        if self._ungraded == self._answered:
            raise TuneryError(
                f"No row can be graded. {self._why_ungraded} To get the completions alone, leave "
                "evaluation.graders out.",
                code="no_usable_rows",
                param="evaluation.graders",
            )

    def _warn(self) -> None:
        if unseen := [name for name in self._unseen if not is_bookkeeping(name)]:
            self._draft.note(
                f"The model does not see {listed(unseen)}. Such columns are only copied to the "
                "predictions. To put one in the prompt, name it in data.prompt_template."
            )
        if self._ungraded:
            self._draft.note(
                f"{self._ungraded} rows are answered but not graded. {self._why_ungraded}"
            )
        if rejected := self._tally.summary.rows.rejected:
            self._draft.note(
                f"{rejected} of {rejected + self._answered} rows cannot be answered: see "
                "`rejections`. They appear in the predictions with their reason."
            )


def _usable(batch: list[Example | BadRow]) -> list[Example]:
    return [example for example in batch if isinstance(example, Example)]
