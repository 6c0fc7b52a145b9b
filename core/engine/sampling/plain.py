"""Decoding with the model's own cache and attention.

Every prompt is read in this way. A model that the slot cache cannot serve also writes its
completions in this way, which is called the plain path.
"""

import inspect
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from core.engine.images import Images
from core.engine.vision import ImageFeed
from core.errors import TuneryError, unsupported
from core.models.heads import unwrapped


def check_can_sample(model: Any) -> None:
    """Raises an error for a model that takes no cache."""
    if not {"cache", "past_key_values"} & _arguments_of(type(unwrapped(model)).forward):
        raise _keeps_no_cache(model)


def next_logits(
    model: Any, ids: torch.Tensor, positions: torch.Tensor, mask: torch.Tensor | None, past: Any
) -> tuple[torch.Tensor, Any]:
    """Runs `ids` after the cache `past`. Returns each row's last logits, and the new cache."""
    arguments = _arguments_of(type(unwrapped(model)).forward)
    cache_name = "cache" if "cache" in arguments else "past_key_values"
    optional = {"position_ids": positions, "logits_to_keep": 1, cache_name: past}
    output = model(
        input_ids=ids,
        attention_mask=mask,
        use_cache=True,
        **{name: value for name, value in optional.items() if name in arguments},
    )
    if (past := getattr(output, cache_name, None)) is None:
        raise _keeps_no_cache(model)
    return output.logits[:, -1], past


class PlainDecoder:
    """Reads prompts, padded on the left, and holds their cache and their next tokens' logits."""

    logits: torch.Tensor

    def __init__(
        self,
        model: Any,
        prompts: list[list[int]],
        prefill_tokens: int,
        images: list[Images] | None = None,
    ) -> None:
        self._model = model
        self.cache: Any = None
        self.shifts = [0] * len(prompts)  # of each row: the next token's position less its index
        rows = [torch.tensor(prompt) for prompt in prompts]
        ids, mask = (
            pad_sequence(each, batch_first=True, padding_side="left").to(model.device)
            for each in (rows, [torch.ones_like(row) for row in rows])
        )
        self._mask, self._is_padded = mask[:, :0], len(set(map(len, prompts))) > 1
        width = max(1, prefill_tokens // len(prompts))
        if images and any(images):
            self._read_with_images(ids, mask, images, width)
            return
        for some_ids, some_mask in zip(ids.split(width, 1), mask.split(width, 1), strict=True):
            self._run(some_ids, some_mask)

    def keep(self, rows: list[int]) -> None:
        """Keeps only these rows, in this order. A row may be named several times."""
        if rows == list(range(len(self._mask))):
            return
        index = torch.tensor(rows, device=self._mask.device)
        self.cache.reorder_cache(index)
        self._mask, self.logits = self._mask[index], self.logits[rows]
        self.shifts = [self.shifts[row] for row in rows]

    def advance(self, tokens: list[int]) -> None:
        """Adds one token to each row."""
        ids = torch.tensor(tokens, device=self._mask.device)[:, None]
        self._run(ids, torch.ones_like(ids))

    def _read_with_images(
        self, ids: torch.Tensor, mask: torch.Tensor, rows: list[Images], width: int
    ) -> None:
        """Reads the prompts in pieces. A piece grows rather than end inside an image."""
        feed, lengths, total = ImageFeed(self._model), mask.sum(dim=1), ids.shape[1]
        spans = [
            (padding + image.start, padding + image.end, image)
            for padding, row in zip((total - lengths).tolist(), rows, strict=True)
            for image in row
        ]
        cuts = [0]
        while cuts[-1] < total:
            cut = min(cuts[-1] + width, total)
            while ends := [end for start, end, _ in spans if start < cut < end]:
                cut = max(ends)
            cuts.append(cut)
        positions = feed.positions(ids, mask, rows)
        for first, last in pairwise(cuts):
            inputs = feed.token_types(ids[:, :last])  # A mask's rule counts from the row's start.
            if positions is not None:
                inputs["position_ids"] = positions[..., first:last]
            with feed.showing([image for at, _, image in spans if first <= at < last], inputs):
                self._run(ids[:, first:last], mask[:, first:last])
        if positions is not None:
            self.shifts = (positions.amax(dim=(0, 2)) + 1 - lengths).tolist()

    def _run(self, ids: torch.Tensor, mask: torch.Tensor) -> None:
        self._mask = torch.cat([self._mask, mask], dim=1)
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if any(self.shifts):
            positions = positions + positions.new_tensor(self.shifts)[:, None]
        padding = self._mask if self._is_padded else None
        self.logits, self.cache = next_logits(self._model, ids, positions, padding, self.cache)


@cache
def _arguments_of(forward: Any) -> set[str]:
    return set(inspect.signature(forward).parameters)


def _keeps_no_cache(model: Any) -> TuneryError:
    return unsupported(
        "model",
        f"{type(unwrapped(model)).__name__} keeps no cache of keys and values, which RL's sampler "
        "needs. Choose a transformer, or an algorithm that does not sample.",
    )
