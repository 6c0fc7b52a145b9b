"""Reads the rows of a `predict` job whose model is a classifier."""

from collections.abc import Iterator
from typing import Any

from core.data.classes import LabelledText, TextEncoder, labelled_texts
from core.data.example import BadRow, Example, Row
from core.data.mix import MixedSource
from core.data.tokens import Encoded, Encoder, LeftOut
from core.errors import unsupported
from core.models.labels import label_ids, label_names
from core.planning.data_settings import first_rows
from core.planning.draft import Draft
from core.planning.grading import GraderTrials
from core.planning.labels import warn_of_cut_texts, warn_of_numbers
from core.planning.predictions.columns import refuse_one_document
from core.planning.predictions.rows import RowPass
from core.spec.data_summary import DataSummary
from core.spec.vocabulary import Vocabulary


class TextPass(RowPass):
    """Writes each row with its text as the prompt, and its label, if any, as the reference."""

    def __init__(self, draft: Draft, vocabulary: Vocabulary) -> None:
        for field in draft.spec.algorithm.model_dump(exclude_defaults=True, exclude={"name"}):
            raise unsupported(f"algorithm.{field}", "A classifier samples nothing. Leave this out.")
        super().__init__(draft, vocabulary, GraderTrials([], draft.task), room=0)
        refuse_one_document(self._data, first_rows(self._data, draft.task), draft.task)
        tokenizer, limit = draft.tokenizer, draft.spec.training.max_length
        self._texts = TextEncoder(tokenizer, Encoder(tokenizer, vocabulary, limit), limit)
        names = label_names(draft.start)
        self._names = {given: names[number] for given, number in label_ids(names).items()}
        self._known: set[str] = set()  # the rows' labels that the classifier can give
        self._unknown = self._longest = 0

    def run(self) -> DataSummary:
        summary = super().run()
        summary.lengths.max = max(summary.lengths.max, self._longest)
        warn_of_cut_texts(self._draft, summary)
        warn_of_numbers(self._draft, label_names(self._draft.start), self._known)
        if self._unknown:
            self._draft.note(
                f"{self._unknown} rows have a label that the classifier cannot give. They count "
                "as wrong."
            )
        return summary

    def _examples(
        self, source: MixedSource, rows: Iterator[Row | BadRow]
    ) -> Iterator[Example | BadRow]:
        return labelled_texts(
            rows, source.settings, source.naming(self._draft.note), needs_labels=False
        )

    def _encode(self, batch: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        for example, row in zip(batch, self._texts.encode(batch), strict=True):
            if isinstance(example, LabelledText) and isinstance(row, Encoded):
                label = example.class_name
                if label in self._names:
                    self._known.add(label)
                elif label is not None:
                    self._unknown += 1
                self._tally.summary.truncation.rows += row.cut_tokens > 0
                self._tally.summary.truncation.tokens += row.cut_tokens
                self._longest = max(self._longest, row.length)
                row.examples[0][0].about = {
                    "line": example.line,
                    "messages": [{"role": "user", "content": example.text}],
                    "reference": label and self._names.get(label, label),
                }
            yield row

    def _can_grade(self, about: dict[str, Any]) -> bool:
        return True  # Every row gets a score: the probability of its label.

    def _count_references(self, batch: list[Example | BadRow]) -> None:
        texts = (example for example in batch if isinstance(example, LabelledText))
        self.reference_lengths.update(1 for example in texts if example.class_name)
