"""Attention over the slot cache for one new token a row, as a transformers implementation.

The rows of a group read their prompt's keys in one matrix product, so those keys are neither copied
nor read more than once. One softmax then covers the prompt's scores and the row's own.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, fields
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, Cache

from core.engine.sampling.cache import LayerSlots, SlotCache, StepShape

SLOT_ATTENTION = "sampler_slots"
_step: ContextVar["StepCache"] = ContextVar("step")


@contextmanager
def during(step: "StepCache") -> Iterator[None]:
    """Makes the step's cache available to attention, since models do not pass it there."""
    token = _step.set(step)
    try:
        yield
    finally:
        _step.reset(token)


@dataclass(frozen=True)
class StepInputs:
    """What a step must know of each row. Every tensor is [rows]."""

    tokens: torch.Tensor
    prompt_lengths: torch.Tensor
    own_lengths: torch.Tensor  # the completion's tokens that the cache already holds
    prompt_slots: torch.Tensor
    members: torch.Tensor  # the row's number within its group, or -1 for a row that only pads

    def to(self, device: torch.device) -> "StepInputs":
        return StepInputs(*(getattr(self, each.name).to(device) for each in fields(self)))


class StepCache(Cache):
    """The slot cache, as the model sees it during one step."""

    def __init__(self, slots: SlotCache, shape: StepShape, inputs: StepInputs) -> None:
        super().__init__(layers=slots.layers_for(shape.rows))
        self._slots, self._shape, self._inputs = slots, shape, inputs
        self._indexes: dict[tuple, _StepIndex] = {}
        self._written: list[tuple[torch.Tensor, torch.Tensor, LayerSlots]] = []

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Stores the new token's keys and values, and returns them as they came."""
        slots = self._slots.attention[layer_idx]
        places = self.index_for(slots).places
        for stored, new in ((slots.own_keys, keys), (slots.own_values, values)):
            width = stored.shape[-1]
            stored.view(-1, width).index_copy_(0, places, new.reshape(-1, width).to(stored.dtype))
        self._written.append((keys, values, slots))
        return keys, values

    def slots_of(self, keys: torch.Tensor, values: torch.Tensor) -> LayerSlots:
        """Returns the slots of the layer that stored these keys and values.

        A layer that shares keys is passed those of an earlier layer.
        """
        for written_keys, written_values, slots in reversed(self._written):
            if written_keys is keys and written_values is values:
                return slots
        raise NotImplementedError("it changes its keys or values after it has cached them")

    def index_for(self, slots: LayerSlots) -> "_StepIndex":
        kind = (slots.own_keys.device, slots.own_keys.shape[1:3], slots.prompt_reach)
        if kind not in self._indexes:
            self._indexes[kind] = _StepIndex(slots, self._shape, self._inputs.to(kind[0]))
        return self._indexes[kind]

    def get_seq_length(self, layer_idx: int = 0) -> int:
        raise NotImplementedError("it takes every row of a batch to be at the same position")

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return 0  # Only masks ask for this and for the sizes, and `_mask_rule` uses neither.

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return query_length, 0


class _StepIndex:
    """A step's indexes and masks. They are computed once for all the layers of one kind."""

    def __init__(self, slots: LayerSlots, shape: StepShape, inputs: StepInputs) -> None:
        _, heads, ring, _ = slots.own_keys.shape
        self.shape, self._inputs = shape, inputs
        self._reach, self._ring = slots.prompt_reach, ring
        self.prompt_tokens = min(shape.prompt_tokens, slots.prompt_reach)
        self.own_tokens = min(shape.own_tokens, ring)
        self._masks: dict[Callable, torch.Tensor] = {}

        # There is an entry for each head of keys. By row, entries are ordered [rows, heads], and
        # by group they are ordered [prompts, heads, group].
        by_row = self._range(shape.rows * heads).view(-1, heads)
        self.places = (by_row * ring + inputs.own_lengths[:, None] % ring).flatten()
        members, count = inputs.members[:, None], shape.prompts * heads * shape.group
        by_group = (inputs.prompt_slots[:, None] * heads + by_row[:1]) * shape.group + members
        self.to_rows = by_group.clamp(min=0).flatten()
        targets = by_group.masked_fill(members < 0, count).flatten()
        self.to_groups = by_row.new_zeros(count + 1).scatter_(0, targets, by_row.flatten())[:count]

    def mask(self, rule: Callable) -> torch.Tensor:
        """Returns [rows, 1, keys], to add to the scores. `rule` is the model's, on positions."""
        if rule not in self._masks:
            prompt, own = self._inputs.prompt_lengths[:, None], self._inputs.own_lengths[:, None]
            in_prompt = (prompt - self._reach).clamp(min=0) + self._range(self.prompt_tokens)
            in_own = own - (own - self._range(self.own_tokens)) % self._ring
            positions = torch.cat([in_prompt, prompt + in_own], dim=1)
            is_seen = torch.cat([in_prompt < prompt, in_own >= 0], dim=1)
            zero = positions.new_zeros(1, 1)
            is_seen &= rule(zero, zero, prompt + own, positions)
            mask = torch.zeros_like(is_seen, dtype=torch.float32)
            self._masks[rule] = mask.masked_fill_(~is_seen, -torch.inf)[:, None]
        return self._masks[rule]

    def _range(self, count: int) -> torch.Tensor:
        return torch.arange(count, device=self._inputs.tokens.device)


def _mask_rule(*, mask_function: Callable, **_: Any) -> Callable:
    """Hands the model's rule (causal, sliding or chunked) to attention, in place of a mask."""
    return mask_function


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Callable,
    scaling: float | None = None,
    **settings: Any,
) -> tuple[torch.Tensor, None]:
    if settings.get("position_bias") is not None:
        raise NotImplementedError("its attention has a position bias")
    step = _step.get()
    slots = step.slots_of(key, value)
    index = step.index_for(slots)
    rows, heads, _, width = query.shape
    with torch.autocast(query.device.type, enabled=False):
        queries = query.reshape(rows * key.shape[1], -1, width).to(slots.own_keys.dtype)
        scores = _scores(queries, slots, index).view(rows, heads, -1)
        scores *= width**-0.5 if scaling is None else scaling
        if cap := settings.get("softcap"):
            scores.div_(cap).tanh_().mul_(cap)
        scores += index.mask(attention_mask)
        if (sinks := settings.get("s_aux")) is not None:
            scores = torch.cat(
                [scores, sinks.float().view(1, heads, 1).expand(rows, -1, -1)], dim=2
            )
        weights = scores.softmax(dim=2).view(*queries.shape[:2], -1)
        output = _weighted_values(weights, slots, index)
    return output.view(rows, 1, heads, -1).to(value.dtype), None


def _scores(queries: torch.Tensor, slots: LayerSlots, index: _StepIndex) -> torch.Tensor:
    """Returns the scores of the prompt's keys, followed by those of the row's own."""
    keys = slots.prompt_keys[: index.shape.prompts, :, : index.prompt_tokens].flatten(0, 1)
    own_keys = slots.own_keys[: index.shape.rows, :, : index.own_tokens].flatten(0, 1)
    of_prompt = _by_group(queries, keys.mT, index)
    return torch.cat([of_prompt, _product(queries, own_keys.mT)], dim=2)


def _weighted_values(weights: torch.Tensor, slots: LayerSlots, index: _StepIndex) -> torch.Tensor:
    prompt, own = index.prompt_tokens, index.own_tokens
    values = slots.prompt_values[: index.shape.prompts, :, :prompt].flatten(0, 1)
    own_values = slots.own_values[: index.shape.rows, :, :own].flatten(0, 1)
    of_prompt = _by_group(weights[..., :prompt], values, index)
    return of_prompt.add_(_product(weights[..., prompt : prompt + own], own_values))


def _by_group(of_rows: torch.Tensor, of_prompts: torch.Tensor, index: _StepIndex) -> torch.Tensor:
    """Multiplies each row's matrix by that of its prompt, in one product for each group."""
    _, height, width = of_rows.shape
    grouped = of_rows.index_select(0, index.to_groups).view(len(of_prompts), -1, width)
    products = _product(grouped, of_prompts)
    return products.view(-1, height, products.shape[2]).index_select(0, index.to_rows)


def _product(left: torch.Tensor, cached: torch.Tensor) -> torch.Tensor:
    """Returns a batched product in float32. Some models' scores are too large for 16 bits."""
    if cached.dtype == torch.float32:
        return torch.bmm(left, cached)
    if cached.is_cuda:
        return torch.bmm(left.to(cached.dtype), cached, out_dtype=torch.float32)
    return torch.bmm(left.float(), cached.float())


AttentionInterface.register(SLOT_ATTENTION, _attend)
AttentionMaskInterface.register(SLOT_ATTENTION, _mask_rule)
