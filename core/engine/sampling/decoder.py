"""The decode step over the slot cache, and the record of which row and prompt is in which slot."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from core.engine.patching import applied, attention_patches
from core.engine.sampling.attention import SLOT_ATTENTION, StepCache, StepInputs, during
from core.engine.sampling.cache import SlotCache, StepShape
from core.engine.sampling.graphs import GraphedStep
from core.engine.sampling.plain import next_logits
from core.engine.sampling.requests import ActiveRow

_PADDING_ROW = (0, 0, 0, 0, 0, -1)  # the token's position, and then the fields of `StepInputs`


@dataclass(eq=False)
class ReadPrompt:
    """A prompt that the model has read, as one row of the model's own cache."""

    length: int
    source: Any  # that cache, until the prompt's last row has started
    source_row: int
    is_last_of_source: bool
    unstarted: int  # its rows that still wait for a slot
    shift: int = 0  # a later token's position less its index, which images can make negative
    slot: int | None = None


class SlotDecoder:
    """Advances the rows in its slots by one token a step.

    With `refuse_graph`, steps are replayed as a CUDA graph, and it is told why if they cannot be.
    """

    def __init__(
        self, model: Any, capacity: StepShape, refuse_graph: Callable[[str], None] | None = None
    ) -> None:
        self._model, self._capacity, self._cache = model, capacity, SlotCache(capacity)
        self._rows: dict[int, tuple[ActiveRow, ReadPrompt]] = {}  # by slot
        self._prompts: dict[int, ReadPrompt] = {}  # by slot
        self._inputs = torch.zeros(capacity.rows, 6, dtype=torch.long, device=model.device)
        self._graphed = GraphedStep(capacity, refuse_graph) if refuse_graph else None
        self._attention = attention_patches(model, SLOT_ATTENTION)

    def __len__(self) -> int:
        return len(self._rows)

    def start(self, row: ActiveRow, prompt: ReadPrompt) -> None:
        """Puts a row that has its first token into a free slot."""
        if prompt.slot is None:
            prompt.slot = _first_free(self._prompts)
            self._prompts[prompt.slot] = prompt
            where = (prompt.slot, prompt.source, prompt.source_row, prompt.length)
            self._cache.store_prompt(*where, is_last=prompt.is_last_of_source)
        slot = _first_free(self._rows)
        self._rows[slot] = (row, prompt)
        self._cache.store_states(slot, prompt.source, prompt.source_row)
        prompt.unstarted -= 1
        if not prompt.unstarted:
            prompt.source = None

    def release_done(self) -> None:
        """Frees the slots of the rows that are done, and of the prompts that no row needs."""
        done = [self._rows.pop(slot)[0] for slot, (row, _) in [*self._rows.items()] if row.is_done]
        if not done:
            return
        used = {prompt for _, prompt in self._rows.values()}
        self._prompts = {at: p for at, p in self._prompts.items() if p in used or p.unstarted}
        if not all(math.isfinite(sum(row.completion.log_probs)) for row in done):
            self._cache.remove_non_finite()

    def step(self) -> tuple[list[ActiveRow], torch.Tensor]:
        """Runs each row's last token. Returns the rows, and the logits of their next tokens."""
        self._close_gaps()
        rows, table = [], []
        members: Counter[int | None] = Counter()
        for slot in range(len(self._rows)):
            row, prompt = self._rows[slot]
            token, own = row.completion.ids[-1], len(row.completion.ids) - 1
            position = prompt.length + prompt.shift + own
            rows.append(row)
            table.append((position, token, prompt.length, own, prompt.slot, members[prompt.slot]))
            members[prompt.slot] += 1
        shape = StepShape(
            rows=len(rows),
            prompts=len(self._prompts),
            group=max(members.values()),
            prompt_tokens=max(prompt.length for prompt in self._prompts.values()),
            own_tokens=max(len(row.completion.ids) for row in rows),
        )
        if self._graphed:
            shape = self._graphed.shape_for(shape)
        padded = torch.tensor(table + [_PADDING_ROW] * (shape.rows - len(rows)))
        self._inputs[: shape.rows].copy_(padded, non_blocking=True)
        if not self._graphed:
            return rows, self._forward(shape)
        logits = self._graphed.run(partial(self._forward, shape), self._cache.states())
        return rows, logits[: len(rows)]

    def _close_gaps(self) -> None:
        """Moves the last rows and prompts into free slots, so that used slots are contiguous."""
        while (last := max(self._rows)) >= len(self._rows):
            free = _first_free(self._rows)
            row, _ = self._rows[free] = self._rows.pop(last)
            self._cache.move_row(last, free, len(row.completion.ids) - 1)
        while (last := max(self._prompts)) >= len(self._prompts):
            free = _first_free(self._prompts)
            prompt = self._prompts[free] = self._prompts.pop(last)
            prompt.slot = free
            self._cache.move_prompt(last, free, prompt.length)

    def _forward(self, shape: StepShape) -> torch.Tensor:
        positions, *fields = self._inputs[: shape.rows].T.contiguous()
        inputs = StepInputs(*fields)
        cache, ids = StepCache(self._cache, shape, inputs), inputs.tokens[:, None]
        with applied(self._attention), during(cache):
            return next_logits(self._model, ids, positions[:, None], None, cache)[0]


def _first_free(taken: dict[int, Any]) -> int:
    return next(slot for slot in range(len(taken) + 1) if slot not in taken)
