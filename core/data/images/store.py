"""The images of a job or a request, each stored once under its key and decoded when needed."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from core.data.images import pictures
from core.models.processor import ImageProcessor

if TYPE_CHECKING:
    from torch import Tensor

IMAGES = "images"  # the folder, beside a plan's tokens
_IN_SIZE_OF = "@"


class ImageStore:
    """Keeps the images' files in `folder`, or in memory if there is none.

    The processor is loaded on first use, so that a job without images never needs it.
    """

    def __init__(self, folder: Path | None, load_processor: Callable[[], ImageProcessor]) -> None:
        self._folder, self._load_processor = folder, load_processor
        self._in_memory: dict[str, bytes] = {}

    @cached_property
    def processor(self) -> ImageProcessor:
        return self._load_processor()

    def put(self, key: str, file: bytes) -> None:
        if self._folder is None:
            self._in_memory[key] = file
        else:
            self._folder.mkdir(exist_ok=True)
            (self._folder / key).write_bytes(file)

    def forget(self) -> None:
        """Drops the files that are held in memory."""
        self._in_memory.clear()

    def picture(self, key: str) -> Image.Image:
        key, _, other = key.partition(_IN_SIZE_OF)
        file = (self._folder / key).read_bytes() if self._folder else self._in_memory[key]
        picture = pictures.decode(file)
        return picture.resize(self.picture(other).size) if other else picture

    def inputs(self, key: str) -> dict[str, "Tensor"]:
        """Returns the tensors that the model's processor makes of one image."""
        return self.processor.inputs(self.picture(key))

    @staticmethod
    def in_size_of(key: str, other: str) -> str:
        """Returns a key for the image `key` resized to `other`, whose tokens it then fills."""
        return key + _IN_SIZE_OF + other
