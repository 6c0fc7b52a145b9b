"""Suggests a column mapping for a table that is read as documents but looks like a task."""

from core.data.shapes import names
from core.data.shapes.detect import RowLayout
from core.data.shapes.sample import ColumnSample
from core.spec.data import DataSpec


def suggest_columns(
    layout: RowLayout, sample: ColumnSample, data: DataSpec
) -> dict[str, str] | None:
    """Returns the `data.columns` that reads a table such as `text,label` as prompt and completion.

    A corpus often has columns beside its text, such as a title or a source. Those get no
    suggestion, and neither does a table whose text column the spec names.
    """
    if layout.shape != "text" or (data.columns and data.columns.text):
        return None
    text = layout.columns["text"]
    others = [
        column
        for column in sample.columns
        if column != text and sample.values(column) and not names.is_bookkeeping(column)
    ]
    answer = _named_like_an_answer(others) or _only_other_column(others, sample)
    return {"prompt": text, "completion": answer} if answer else None


def _named_like_an_answer(columns: list[str]) -> str | None:
    matches = (
        column
        for name in names.ANSWERS_TO_A_TEXT
        for column in columns
        if name in (names.fold(column), *names.words(column)[-1:])
    )
    return next(matches, None)


def _only_other_column(columns: list[str], sample: ColumnSample) -> str | None:
    """Returns the one column that does not describe the document, if it holds text or classes."""
    left = [c for c in columns if not names.ABOUT_A_DOCUMENT.intersection(names.words(c))]
    if len(left) != 1:
        return None
    return left[0] if sample.mostly(left[0], lambda v: isinstance(v, str | int)) else None
