"""Finds the column that holds the rows' images."""

from core.data.shapes import names
from core.data.shapes.images import holds_images
from core.data.shapes.sample import ColumnSample

# Beside an image and no prompt, one of these is what the model should say about the image.
CAPTIONS = names.folded("text caption description label class category")


def image_column(
    sample: ColumnSample, taken: list[str], *, by_values: bool, by_name: bool
) -> str | None:
    """Returns the column of images, if there is one.

    With `by_values`, it is one whose values are images, preferably `image` or `images`. With
    `by_name`, a filled column of that name counts whatever it holds, so its faults are reported.
    """
    named = [c for c in sample.named(names.SYNONYMS["images"], taken) if sample.values(c)]
    others = [c for c in sample.columns if c not in (*named, *taken) and not _is_text_role(c)]
    for column in (*named, *others) if by_values else ():
        if sample.mostly(column, lambda value: holds_images(value, sample.has_files)):
            return column
    return named[0] if named and by_name else None


def _is_text_role(column: str) -> bool:
    return names.fold(column) in names.KNOWN
