"""The places of images in sequences, and how a batch carries them.

An image fills a span of a sequence. The tokens in it that have the model's `image_token_id` are its
slots: the model replaces the embedding of each by one of the image's features.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch

# Returns the processor's tensors for the one image that has this key.
ReadImage = Callable[[str], dict[str, torch.Tensor]]


@dataclass(frozen=True, order=True)
class PlacedImage:
    """An image in a sequence, from its first slot to past its last. Equal keys are equal pixels."""

    key: str
    start: int
    end: int
    read: ReadImage = field(compare=False, repr=False)


Images = tuple[PlacedImage, ...]  # those of one sequence, in order


def placed(spans: list[dict[str, Any]] | None, read: ReadImage | None) -> Images:
    """Returns a sequence's images, from the spans that its planned example holds."""
    if not spans:
        return ()
    if read is None:
        raise ValueError("A sequence has images, and nothing was given to read them with.")
    return tuple(PlacedImage(span["key"], span["start"], span["end"], read) for span in spans)


@dataclass(frozen=True)
class RowImages:
    """The images of each row of a batch. It is cut and moved as a tensor of [sequences] is."""

    rows: list[Images]

    def dim(self) -> int:
        return 1

    def __getitem__(self, rows: list[int] | torch.Tensor) -> "RowImages":
        return RowImages([self.rows[row] for row in torch.arange(len(self.rows))[rows].tolist()])

    def to(self, _device: Any) -> Self:
        """Moves nothing, since an image is read only by the pass that needs it."""
        return self


def told_apart(ids: torch.Tensor, rows: list[Images]) -> tuple[torch.Tensor, list[PlacedImage]]:
    """Returns ids in which different images are different tokens, and the distinct images.

    The first slot of the distinct image number n gets the id -1 - n. Two sequences with different
    images therefore share no prefix past that slot. The rows must be padded on the right.
    """
    distinct = {image.key: image for row in rows for image in row}
    numbers = {key: number for number, key in enumerate(distinct)}
    ids = ids.to("cpu", copy=True)
    for at, row in enumerate(rows):
        for image in row:
            ids[at, image.start] = -1 - numbers[image.key]
    return ids, list(distinct.values())
