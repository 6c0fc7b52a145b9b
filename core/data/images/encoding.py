"""Checks and stores the images of a job's rows or of a request, and gives each its tokens."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from core.data.dialect import QUESTION, Dialect
from core.data.example import BadRow, Example, ImageFile, ImageSpan, Message
from core.data.images import marks, pictures
from core.data.images.store import ImageStore
from core.data.template import RowError
from core.errors import TuneryError
from core.fixes import propose
from core.models.processor import Expansion
from core.spec.data_summary import PreviewImage

_THREADS = min(os.cpu_count() or 1, 4)  # Pillow decodes without holding Python's lock.


class _Decoded(NamedTuple):
    size: tuple[int, int]
    file: bytes  # as it is stored: the original, unless that was scaled down


class ImageEncoder:
    """Takes in the images of rows, and expands their placeholders as the model's processor does.

    `slot_id` is the token that takes an image's features. A job that cannot take images has a
    `refusal` in its place. Without `keeps_all`, only the latest batch's images are stored.
    """

    def __init__(
        self,
        store: ImageStore,
        tokenizer: PreTrainedTokenizerBase,
        max_side: int | None,
        *,
        slot_id: int | None,
        refusal: TuneryError | None = None,
        keeps_all: bool = True,
    ) -> None:
        self.store, self._tokenizer, self._max_side = store, tokenizer, max_side
        self._refusal, self._keeps_all = refusal, keeps_all
        self._slot = None if refusal or slot_id is None else tokenizer.decode([slot_id])
        self.sizes: dict[str, tuple[int, int]] = {}  # of the images taken in, by key
        self.stored_bytes = 0
        self._line_with_slot: int | None = None  # of the first row whose text holds that token

    @property
    def takes_images(self) -> bool:
        return self._refusal is None

    def admit(self, batch: list[Example | BadRow]) -> list[Example | BadRow]:
        """Decodes and stores the rows' images. A row with an unusable image becomes a BadRow."""
        examples = [row for row in batch if isinstance(row, Example)]
        files = {key: file for example in examples for key, file in example.images.items()}
        if files:
            self._check_job(next(example.line for example in examples if example.images))
        faults = self._take_in(files)
        return [self._checked(row, faults) if isinstance(row, Example) else row for row in batch]

    def admit_request(self, messages: list[Message], files: dict[str, ImageFile]) -> None:
        """Decodes and stores a request's images. Raises RowError if one is unusable."""
        self._check_job(None)
        self._check(Example(0, "messages", messages=messages, images=files), self._take_in(files))

    def expanded(self, text: str, keys: Iterator[str]) -> str:
        """Replaces each placeholder in a rendered text by the tokens of the next image."""
        first, *rest = text.split(self.store.processor.placeholder)
        return first + "".join(self.expansion(next(keys)).text + after for after in rest)

    def expanded_prompt(self, text: str, keys: list[str]) -> str:
        """Like `expanded`, for a text that must hold exactly these images."""
        self.check_written(text, keys)
        return self.expanded(text, iter(keys))

    def check_written(self, text: str, keys: list[str]) -> None:
        """Raises unless the chat template has written one placeholder for each image."""
        written = text.count(self.store.processor.placeholder)
        if written != len(keys):
            raise RowError(
                f"The chat template writes {written} images for the {len(keys)} that are given. "
                "Many templates show only the images in the user's turns. Move them there."
            )

    def spans(self, ids: list[int], keys: list[str]) -> list[ImageSpan]:
        """Returns where each image stands in a sequence, which may end before the later ones."""
        slot_id = self.store.processor.slot_id
        slots = [position for position, token in enumerate(ids) if token == slot_id]
        spans: list[ImageSpan] = []
        first = 0
        for key in keys:
            if first == len(slots):
                break
            last = first + self.expansion(key).slots - 1
            spans.append({"key": key, "start": slots[first], "end": slots[last] + 1})
            first = last + 1
        return spans

    def expansion(self, key: str) -> Expansion:
        return self.store.processor.expansion(self.sizes[key])

    def preview(self, key: str) -> PreviewImage:
        width, height = self.sizes[key]
        thumbnail = pictures.thumbnail(self.store.picture(key))
        tokens = self.expansion(key).slots
        return PreviewImage(thumbnail=thumbnail, width=width, height=height, tokens=tokens)

    def _check_job(self, line: int | None) -> None:
        """Raises if the job, its model or its chat template cannot take images."""
        if refusal := self._refusal:
            where = f"The row at line {line} has an image. " if line else ""
            raise TuneryError(where + refusal.message, code=refusal.code, param=refusal.param)
        if self.sizes:
            return
        if self._line_with_slot:
            message = f"Row at line {self._line_with_slot}: {_holds_token(str(self._slot))}"
            raise TuneryError(message, code="invalid_row")
        asked: Message = {"role": "user", "content": marks.mark(marks.key_of(b"")) + QUESTION}
        if Dialect(self._tokenizer).probe([asked], []).count(self.store.processor.placeholder) != 1:
            raise TuneryError(
                "The chat template does not write images. Use a template that writes "
                f"{self.store.processor.placeholder} for each part of type `image`, such as that "
                "of the model's instruction-tuned version.",
                code="invalid_template",
                param="chat_template",
            )

    def _take_in(self, files: dict[str, ImageFile]) -> dict[str, str]:
        """Decodes and stores the files that are new. Returns the fault of each unusable one."""
        if not self._keeps_all:
            self.store.forget()
        new = [key for key in files if key not in self.sizes or not self._keeps_all]
        faults: dict[str, str] = {}
        if not new:
            return faults
        with ThreadPoolExecutor(_THREADS) as pool:
            results = pool.map(self._decoded, (files[key].content for key in new))
            for key, decoded in zip(new, results, strict=True):
                if isinstance(decoded, str):
                    faults[key] = decoded
                elif fault := self._why_unprocessable(decoded.size):
                    faults[key] = fault
                else:
                    self._keep(key, decoded)
        return faults

    def _decoded(self, file: bytes) -> _Decoded | str:
        try:
            picture = pictures.decode(file)
        except pictures.BrokenImage as error:
            return str(error)
        scaled = pictures.within(picture, self._max_side)
        return _Decoded(scaled.size, file if scaled is picture else pictures.as_png(scaled))

    def _why_unprocessable(self, size: tuple[int, int]) -> str | None:
        try:
            if self.store.processor.expansion(size).slots:
                return None
            cause = "it gets no tokens"
        except (ValueError, IndexError, ZeroDivisionError) as error:
            cause = str(error)[:200]
        return (
            f"is {size[0]} x {size[1]} pixels, which the model's processor refuses ({cause}). "
            "Crop or pad it."
        )

    def _keep(self, key: str, decoded: _Decoded) -> None:
        self.stored_bytes += 0 if key in self.sizes else len(decoded.file)
        self.sizes[key] = decoded.size
        self.store.put(key, decoded.file)

    def _checked(self, example: Example, faults: dict[str, str]) -> Example | BadRow:
        try:
            self._check(example, faults)
        except RowError as error:
            return BadRow(example.line, str(error))
        return without_files(example)

    def _check(self, example: Example, faults: dict[str, str]) -> None:
        for key, file in example.images.items():
            if key in faults:
                raise RowError(f"{file.title} {faults[key]}")
        if self._slot is None:
            return
        # The model takes every such token in a batch for a part of an image, even in other rows.
        tokens = {self._slot, self.store.processor.placeholder} if example.images else {self._slot}
        text = example.text or repr((example.turns, example.tools))
        if token := next((token for token in sorted(tokens) if token in text), None):
            if self.sizes:
                raise RowError(_holds_token(token))
            self._line_with_slot = self._line_with_slot or example.line


def without_files(example: Example) -> Example:
    """Returns the example without its images' bytes, for keeping it once those are stored."""
    if not example.images:
        return example
    images = {key: file._replace(content=b"") for key, file in example.images.items()}
    return replace(example, images=images)


def too_many_image_tokens() -> str:
    """Returns the sentence to add for a row with images that is too long."""
    return " Its images take fewer tokens if you set " + propose("data.max_image_side", 512) + "."


def _holds_token(token: str) -> str:
    return (
        f"Its text holds {token}, the model's own token for an image, and no image goes with it. "
        "Remove the token, or add the image."
    )
