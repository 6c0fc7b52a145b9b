"""Reads and encodes a classifier's rows: a text, and its label."""

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from typing import Any

from transformers import PreTrainedTokenizerBase

from core.data.example import BadRow, Example, PredictedRow, Row, Unused
from core.data.shapes import SAMPLE_ROWS, names
from core.data.shapes.faults import ParseError, brief, listed
from core.data.shapes.image_columns import image_column
from core.data.shapes.sample import ColumnSample
from core.data.shapes.template import PromptTemplate
from core.data.shapes.values import as_text, is_blank, written
from core.data.tokens import Encoded, Encoder, LeftOut, Sequence
from core.errors import TuneryError, did_you_mean, unsupported
from core.fixes import propose
from core.models.labels import normal_label
from core.spec.classification import LONGEST_LABEL
from core.spec.data import DataSpec

# The roles of `data.columns` that can name the text, and those that can name the label.
_TEXT_ROLES, _LABEL_ROLES = ("text", "prompt"), ("label", "completion")
_TEXT_NAMES = (
    *names.SYNONYMS["text"],
    *names.folded("sentence review comment message tweet utterance"),
    *names.SYNONYMS["prompt"],
)
_LABEL_NAMES = (*names.ANSWERS_TO_A_TEXT, *names.SYNONYMS["completion"])
_NOT_READ = "A classifier reads only the text, and learns only the label."


@dataclass(frozen=True)
class LabelledText(Example):
    """A text to classify. Only in a `predict` job may its label be missing."""

    class_name: str | None = None


def labelled_texts(
    rows: Iterable[Row | BadRow],
    data: DataSpec,
    note: Callable[[str], None],
    *,
    needs_labels: bool = True,
) -> Iterator[Example | BadRow]:
    """Yields a labelled text or a bad row for each row, in order."""
    remaining = iter(rows)
    head = list(islice(remaining, SAMPLE_ROWS))
    readable = [row for row in head if isinstance(row, Row)]
    layout = None
    for row in chain(head, remaining):
        if isinstance(row, BadRow):
            yield row
            continue
        needs_column = needs_labels and not isinstance(row, PredictedRow)
        layout = layout or _Layout(ColumnSample(readable or [row]), data, note, needs_column)
        try:
            yield layout.read(row, needs_labels)
        except ParseError as error:
            yield BadRow(row.line, str(error))


def _label_name(value: Any) -> str:
    """Returns a cell's label as text, or raises if it cannot be one label."""
    if isinstance(value, dict | list):
        raise ParseError(
            f"Its label is {brief(value)}, and a classifier gives each text one label. Keep one, "
            'or use "sft" to train a model that writes several.'
        )
    name = normal_label(written(value))
    if len(name) > LONGEST_LABEL:
        raise ParseError(
            f"Its label is over {LONGEST_LABEL} characters long. Name the labels' column in "
            "data.columns.label."
        )
    return name


class _Layout:
    """The columns of one source that hold the text and the label."""

    def __init__(
        self, sample: ColumnSample, data: DataSpec, note: Callable[[str], None], needs_label: bool
    ) -> None:
        self._sample = sample
        self._given = data.columns.model_dump(exclude_none=True) if data.columns else {}
        _check_settings(data, self._given)
        self._text, self._label = self._named(_TEXT_ROLES), self._named(_LABEL_ROLES)
        template = data.prompt_template
        self._template = PromptTemplate(template, sample.columns, self._text) if template else None
        if self._text is None and self._template is None:
            self._text = next(iter(sample.named(_TEXT_NAMES, self._used)), None)
        if self._given.keys().isdisjoint(_LABEL_ROLES):
            self._label = self._likely_label(needs_label)
        if self._text is None and self._template is None:
            texts = [c for c in self._free if sample.mostly(c, lambda v: isinstance(v, str))]
            self._text = texts[0] if len(texts) == 1 else None
        self._refuse_images()
        if (self._label is None and needs_label) or not (self._text or self._template):
            raise self._not_found()
        if self._label and not self._given and (self._text, self._label) != ("text", "label"):
            text = "data.prompt_template" if template else brief(self._text)
            note(
                f"The text is read from {text}, and its label from {brief(self._label)}. "
                "data.columns.text and data.columns.label name other columns."
            )

    def _refuse_images(self) -> None:
        """Refuses a column of images, unless the spec has named other columns to read."""
        column = image_column(self._sample, [], by_values=True, by_name=not self._given)
        if column and (column in self._used or not self._given):
            raise unsupported(
                "algorithm",
                f"The column {brief(column)} holds images, and a classifier reads only text. Use "
                '"sft" with a model that reads images, or name a column in data.columns.text.',
            )

    def read(self, row: Row, needs_label: bool) -> LabelledText:
        fields = row.fields
        if self._template:
            text = self._template.render(fields)
        else:
            text = as_text(_cell(fields, self._text), brief(self._text))
        if is_blank(text):
            raise ParseError(f"Its text, in {brief(self._text)}, is empty. Fill it in.")
        value = _cell(fields, self._label)
        if isinstance(row, PredictedRow):
            value = row.completion["content"]
        if is_blank(value) and needs_label:
            raise ParseError("It has no label. Give it one.")
        name = None if is_blank(value) else _label_name(value)
        used = {names.fold(column) for column in self._used}
        unused = [
            Unused((column,), _NOT_READ, self._how_to_read(column))
            for column, held in fields.items()
            if names.fold(column) not in used and not is_blank(held)
        ]
        return LabelledText(
            row.line, "text_label", text=text, columns=fields, unused=unused, class_name=name
        )

    @property
    def _used(self) -> list[str]:
        in_template = self._template.columns if self._template else []
        return [*in_template, *filter(None, (self._text, self._label))]

    @property
    def _free(self) -> list[str]:
        left = (column for column in self._sample.columns if column not in self._used)
        return [column for column in left if not names.is_bookkeeping(column)]

    def _named(self, roles: tuple[str, ...]) -> str | None:
        """Returns the column that the spec gives one of these roles."""
        columns = self._sample.columns
        for role in filter(self._given.get, roles):
            name = self._given[role]
            if found := names.find(name, columns):
                return found
            raise TuneryError(
                f"There is no column {brief(name)}.{did_you_mean(name, columns)} Columns found: "
                f"{listed(columns)}.",
                code="unknown_column",
                param=f"data.columns.{role}",
            )
        return None

    def _likely_label(self, is_needed: bool) -> str | None:
        """Returns a column that is named like a label or, if one is needed, the only one left."""
        if named := self._sample.named(_LABEL_NAMES, self._used):
            return named[0]
        return self._free[0] if is_needed and self._used and len(self._free) == 1 else None

    def _how_to_read(self, column: str) -> str:
        if self._template:
            return f"To add {brief(column)} to the text, put {{{column}}} in data.prompt_template."
        if names.fold(column) in _LABEL_NAMES:
            return "To learn it instead, set " + propose("data.columns.label", column) + "."
        template = propose("data.prompt_template", f"{{{self._text}}}\n\n{{{column}}}")
        return f"To add {brief(column)} to the text, set " + template + "."

    def _not_found(self) -> TuneryError:
        return TuneryError(
            "A classifier needs a column of texts and a column of labels, and it is not clear "
            f"which they are. Columns found: {listed(self._sample.columns)}. Name them in "
            "data.columns.text and data.columns.label. To make the text of several columns, give "
            "data.prompt_template.",
            code="wrong_shape",
        )


def _cell(fields: dict[str, Any], column: str | None) -> Any:
    key = column and names.find(column, list(fields))
    return fields[key] if key else None


def _check_settings(data: DataSpec, given: dict[str, str]) -> None:
    """Refuses the settings of conversations, which would have no effect."""
    if data.system_prompt:
        raise unsupported(
            "data.system_prompt",
            "A classifier reads plain text. Put any instruction in data.prompt_template.",
        )
    for role in filter(given.get, given):
        if role not in (*_TEXT_ROLES, *_LABEL_ROLES):
            problem = "A classifier's columns are `text` and `label`. Leave this out."
            raise unsupported(f"data.columns.{role}", problem)
    for usual, other in (_TEXT_ROLES, _LABEL_ROLES):
        if given.get(usual) and given.get(other):
            problem = f"For a classifier, this means the same as `{usual}`. Leave one of them out."
            raise unsupported(f"data.columns.{other}", problem)


class TextEncoder:
    """Encodes each text as `tokenizer(text, truncation=True)` does, with no chat template.

    That is how `pipeline("text-classification")` and servers will give it to the classifier.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, encoder: Encoder, max_length: int
    ) -> None:
        if max_length <= (special := tokenizer.num_special_tokens_to_add()):
            problem = f"The tokenizer's own {special} tokens would leave no room. Raise this."
            raise unsupported("training.max_length", problem)
        self._tokenizer, self._encoder, self._max_length = tokenizer, encoder, max_length

    def encode(self, examples: list[Example | BadRow]) -> Iterator[Encoded | LeftOut | BadRow]:
        texts = [example.text for example in examples if isinstance(example, Example)]
        found = iter(self._tokenizer(texts, verbose=False)["input_ids"] if texts else [])
        for example in examples:
            yield example if isinstance(example, BadRow) else self._row(example, next(found))

    def _row(self, example: Example, whole: list[int]) -> Encoded | BadRow:
        assert isinstance(example, LabelledText)
        ids, limit = whole, self._max_length
        if len(whole) > limit:  # The tokenizer cuts it, and keeps tokens such as BERT's last SEP.
            ids = self._cutter(example.text, truncation=True, max_length=limit)["input_ids"]
        cut = len(whole) - len(ids)
        # A decoder's head reads the last token that is not padding, whatever follows it.
        while ids and ids[-1] == self._tokenizer.pad_token_id:
            ids = ids[:-1]
        if not ids:
            return BadRow(example.line, "Its text has no tokens. Fill it in.")
        sequence = Sequence(ids, [False] * len(ids), {"label": example.class_name})
        row = Encoded(example.line, [[sequence]], len(whole), is_document=True, cut_tokens=cut)
        return self._encoder.within_embedding(row)

    @cached_property
    def _cutter(self) -> PreTrainedTokenizerBase:
        """A copy of the tokenizer, since one that has truncated saves that setting in its files."""
        return copy.deepcopy(self._tokenizer)
