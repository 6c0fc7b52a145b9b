"""Finds the column that holds the rows' images."""

from itertools import islice

from core.data.example import RowWithFiles
from core.data.shapes import names
from core.data.shapes.images import came_with_data, holds_images
from core.data.shapes.sample import ColumnSample
from core.data.shapes.values import is_blank

# Beside an image and no prompt, one of these is what the model should say about the image.
CAPTIONS = names.folded("text caption description label class category")
_TRIED_ROWS = 10  # Looking for a file may cost a request to the hub.


def image_column(
    sample: ColumnSample, taken: list[str], *, by_values: bool, by_name: bool
) -> str | None:
    """Returns the column of images, if there is one.

    With `by_values`, it is one whose images came with the data, preferably `image` or `images`.
    With `by_name`, a filled column of that name counts whatever it holds, so that its faults
    are reported.
    """
    named = [c for c in sample.named(names.SYNONYMS["images"], taken) if sample.values(c)]
    others = [c for c in sample.columns if c not in (*named, *taken) and not _is_text_role(c)]
    for column in (*named, *others) if by_values else ():
        if sample.mostly(column, holds_images) and _came_with_data(sample, column):
            return column
    return named[0] if named and by_name else None


def _came_with_data(sample: ColumnSample, column: str) -> bool:
    """Whether a column's images are there. A table of text may only name the scans it came from."""
    filled = (row for row in sample.rows if not is_blank(row.fields.get(column)))
    return any(
        came_with_data(row.fields[column], row.read_file if isinstance(row, RowWithFiles) else None)
        for row in islice(filled, _TRIED_ROWS)
    )


def _is_text_role(column: str) -> bool:
    return names.fold(column) in names.KNOWN
