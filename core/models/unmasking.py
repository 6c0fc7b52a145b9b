"""Sampling from a masked-diffusion model: append masks to a prompt, and fill them in.

Blocks are filled from left to right. Each step predicts every mask of the current block, and keeps
the most confident predictions. This file needs only torch, because each export carries a copy.
"""

import json
import math
import random
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence


@dataclass(frozen=True)
class Unmasking:
    mask_id: int
    shift_logits: bool  # whether a token is predicted at the position before it
    stop_ids: list[int]
    context: int | None
    reply_length: int
    block_size: int = 32
    steps: int | None = None  # None: one for each mask
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    order: str = "confidence"  # or "random"
    stops_last: bool = True
    guidance: float = 0.0

    def __post_init__(self) -> None:
        if self.order not in ("confidence", "random"):
            raise ValueError(f"order is 'confidence' or 'random', not {self.order!r}.")

    @classmethod
    def of(cls, record: dict[str, Any], **changes: Any) -> "Unmasking":
        model = {name: record[name] for name in ("mask_id", "shift_logits", "stop_ids", "context")}
        return cls(**model | record["sampler"] | changes)

    @classmethod
    def load(cls, folder: str | Path, **changes: Any) -> "Unmasking":
        return cls.of(json.loads(Path(folder, "diffusion.json").read_bytes()), **changes)


def unmask(
    model: Any, prompts: list[list[int]], settings: Unmasking, seeds: list[Any] | None = None
) -> list[list[int]]:
    """Returns each prompt's completion. One that ended by itself includes its stop token."""
    return deque(unmask_in_steps(model, prompts, settings, seeds), maxlen=1)[0]


@torch.no_grad()
def unmask_in_steps(
    model: Any, prompts: list[list[int]], settings: Unmasking, seeds: list[Any] | None = None
) -> Iterator[list[list[int]]]:
    """After each step, yields every completion up to its first remaining mask.

    A row's result does not depend on the other rows of the batch.
    """
    drop_causal_flags(model)
    seeds = seeds or [random.random() for _ in prompts]
    drafts = [_Draft(prompt, settings, seed) for prompt, seed in zip(prompts, seeds, strict=True)]
    while live := [draft for draft in drafts if not draft.is_done]:
        asked = [draft.open_positions() for draft in live]
        logits = _predict(model, [draft.ids for draft in live], asked, settings)
        if settings.guidance:
            unprompted = _predict(model, [draft.unprompted() for draft in live], asked, settings)
            logits += settings.guidance * (logits - unprompted)
        if logits.isnan().any():
            raise FloatingPointError("The model's output is NaN: its weights are damaged.")
        logits[:, settings.mask_id] = -torch.inf
        for draft, at, own in zip(live, asked, logits.split([*map(len, asked)]), strict=True):
            draft.fill(at, own)
        yield [draft.reply for draft in drafts]


def drop_causal_flags(model: Any) -> None:
    """Sets `is_causal` to False on every layer.

    When a batch needs no attention mask, some decoders read that flag and not their config.
    """
    for module in model.modules():
        if vars(module).get("is_causal") is True:
            module.is_causal = False


def logits_at(
    model: Any, ids: torch.Tensor, attended: torch.Tensor, wanted: torch.Tensor, shift_logits: bool
) -> torch.Tensor:
    """Returns the logits at the `wanted` positions as [positions, vocabulary], in row order.

    The output head is run on those positions only.
    """
    rows, positions = wanted.nonzero(as_tuple=True)
    positions = positions - int(shift_logits)
    narrowed = []

    def narrow(_head: Any, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        narrowed.append(True)
        hidden = inputs[0]
        return hidden[rows.to(hidden.device), positions.to(hidden.device)][None], *inputs[1:]

    head = model.get_output_embeddings()
    hooks = [head.register_forward_pre_hook(narrow)] if isinstance(head, torch.nn.Module) else []
    try:
        logits = model(input_ids=ids, attention_mask=attended).logits
    finally:
        for hook in hooks:
            hook.remove()
    if narrowed:
        return logits.squeeze(0)
    # the model never called the head
    return logits[rows.to(logits.device), positions.to(logits.device)]


def _predict(
    model: Any, rows: list[list[int]], asked: list[list[int]], settings: Unmasking
) -> torch.Tensor:
    ids = pad_sequence([torch.tensor(row) for row in rows], True, settings.stop_ids[0])
    attended = torch.arange(ids.shape[1]) < torch.tensor([[len(row)] for row in rows])
    wanted = torch.zeros_like(attended)
    for row, positions in enumerate(asked):
        wanted[row, positions] = True
    ids, attended = ids.to(model.device), attended.long().to(model.device)
    return logits_at(model, ids, attended, wanted, settings.shift_logits).float()


class _Draft:
    """A prompt and its completion so far."""

    def __init__(self, prompt: list[int], settings: Unmasking, seed: Any) -> None:
        length = settings.reply_length
        length = min(length, settings.context - len(prompt)) if settings.context else length
        if not prompt or length < 1:
            raise ValueError("A prompt must hold a token, and leave room for one in the context.")
        self.ids = [*prompt, *[settings.mask_id] * length]
        self._start, self._settings, self._random = len(prompt), settings, random.Random(repr(seed))
        self._steps = deque(_steps(length, settings.block_size, settings.steps or length))

    @property
    def reply(self) -> list[int]:
        reply = []
        for token in self.ids[self._start :]:
            if token == self._settings.mask_id:
                break
            reply.append(token)
            if token in self._settings.stop_ids:
                break
        return reply

    @property
    def is_done(self) -> bool:
        return not self._steps or any(token in self._settings.stop_ids for token in self.reply[-1:])

    def unprompted(self) -> list[int]:
        return [self._settings.mask_id] * self._start + self.ids[self._start :]

    def open_positions(self) -> list[int]:
        block_end = self._start + self._steps[0][0]
        return [
            at for at in range(self._start, block_end) if self.ids[at] == self._settings.mask_id
        ]

    def fill(self, positions: list[int], logits: torch.Tensor) -> None:
        _, count = self._steps.popleft()
        tokens = self._choose(logits)
        if self._settings.order == "random":
            scores = [self._random.random() for _ in positions]
        else:
            scores = logits.log_softmax(dim=-1).gather(1, tokens)[:, 0].tolist()
        chosen = tokens[:, 0].tolist()
        if self._settings.stops_last:
            # The padding stop tokens are the most confident predictions. Filled in first, they
            # would spread leftwards until no room was left for the completion.
            stops = self._settings.stop_ids
            scores = [-math.inf if t in stops else s for t, s in zip(chosen, scores, strict=True)]
        for best in sorted(range(len(positions)), key=lambda at: -scores[at])[:count]:
            self.ids[positions[best]] = chosen[best]

    def _choose(self, logits: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        if not settings.temperature:
            return logits.argmax(dim=-1, keepdim=True)
        tempered = (logits - logits.amax(dim=-1, keepdim=True)).double() / settings.temperature
        probs, order = tempered.softmax(dim=-1), None
        if settings.top_k or settings.top_p < 1:
            probs, order = probs.topk(min(settings.top_k or probs.shape[1], probs.shape[1]))
            before = probs.cumsum(dim=-1) - probs
            probs[before > settings.top_p * probs.sum(dim=-1, keepdim=True)] = 0
        cumulative = probs.cumsum(dim=-1)
        draws = cumulative.new_tensor([[self._random.random()] for _ in probs])
        picks = torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True)
        picks = picks.clamp(max=probs.shape[1] - 1)
        return picks if order is None else order.gather(1, picks)


def _steps(length: int, block_size: int, steps: int) -> Iterator[tuple[int, int]]:
    """Yields, for each step, where its block ends and how many masks it fills."""
    for start, end in pairwise([*range(0, length, block_size), length]):
        size = end - start
        own = min(max(steps * end // length - steps * start // length, 1), size)
        yield from ((end, size // own + (step < size % own)) for step in range(own))
