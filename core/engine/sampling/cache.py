"""The slot cache: keys, values and recurrent states in tensors that are allocated once.

A prompt's keys and values take one prompt slot, which all its completions read. A completion takes
one row slot, for the keys and values of its own tokens and for its recurrent states.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import cache_utils

_KNOWN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.LinearAttentionLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
    cache_utils.DummyLayer,
)
_STATE_NAMES = ("conv_states", "recurrent_states")


@dataclass(frozen=True)
class StepShape:
    """How much of the cache a step reads. Slots in use are always the first ones."""

    rows: int
    prompts: int
    group: int  # the most rows that share a prompt
    prompt_tokens: int
    own_tokens: int  # of a completion, with the token that the step adds


@dataclass(frozen=True)
class LayerSlots:
    """One attention layer's keys and values, each [slots, heads, tokens, width].

    With a sliding window, a prompt slot holds only the end of its prompt, and a row slot is a ring
    in which each token overwrites one that has left the window.
    """

    prompt_keys: torch.Tensor
    prompt_values: torch.Tensor
    own_keys: torch.Tensor
    own_values: torch.Tensor
    prompt_reach: int  # how many of a prompt's last tokens are kept


class SlotCache:
    """Keys, values and states for all slots.

    They take their shapes from the first prompt stored.
    """

    def __init__(self, capacity: StepShape) -> None:
        self._capacity = capacity
        self.attention: dict[int, LayerSlots] = {}
        self._layers: list[Any] = []  # transformers' own, with a state for each row slot

    def store_prompt(self, slot: int, source: Any, row: int, length: int, *, is_last: bool) -> None:
        """Copies a prompt's keys and values into a slot, from a row of the model's cache `source`.

        With `is_last`, each layer of `source` is freed as it is copied, so that a long prompt is
        never held twice.
        """
        if not self._layers:
            _check_is_known(source)
            self._layers = [self._with_state_slots(layer) for layer in source.layers]
        for index, layer in enumerate(source.layers):
            if getattr(layer, "keys", None) is None:
                continue
            if index not in self.attention:
                self.attention[index] = self._key_slots(layer)
            slots = self.attention[index]
            kept = min(length, slots.prompt_reach)
            slots.prompt_keys[slot, :, :kept] = layer.keys[row, :, -kept:]
            slots.prompt_values[slot, :, :kept] = layer.values[row, :, -kept:]
            if is_last:
                layer.keys = layer.values = None

    def store_states(self, slot: int, source: Any, row: int) -> None:
        """Starts a row slot from the recurrent states that a prompt left in a row of `source`."""
        for ours, theirs in zip(self.states(), _states_of(source.layers), strict=True):
            ours[slot] = theirs[row]

    def states(self) -> list[torch.Tensor]:
        """Returns the recurrent and convolution states, each with one entry for a row slot."""
        return list(_states_of(self._layers))

    def move_row(self, source: int, target: int, tokens: int) -> None:
        for slots in self.attention.values():
            for tensor in (slots.own_keys, slots.own_values):
                tensor[target, :, :tokens] = tensor[source, :, :tokens]
        for state in self.states():
            state[target] = state[source]

    def move_prompt(self, source: int, target: int, tokens: int) -> None:
        for slots in self.attention.values():
            for tensor in (slots.prompt_keys, slots.prompt_values):
                tensor[target, :, :tokens] = tensor[source, :, :tokens]

    def remove_non_finite(self) -> None:
        """Zeroes NaNs and infinities, which a mask would not hide from a slot's next user."""
        for slots in self.attention.values():
            for tensor in (
                slots.prompt_keys,
                slots.prompt_values,
                slots.own_keys,
                slots.own_values,
            ):
                tensor.nan_to_num_(0, 0, 0)

    def layers_for(self, rows: int) -> list[Any]:
        """Returns transformers' cache layers, whose states are views of the first row slots."""
        return [_with_states(layer, lambda state: state[:rows]) for layer in self._layers]

    def _with_state_slots(self, layer: Any) -> Any:
        rows = self._capacity.rows
        ours = _with_states(copy.copy(layer), lambda one: one.new_zeros(rows, *one.shape[1:]))
        ours.keys = ours.values = None
        return ours

    def _key_slots(self, layer: Any) -> LayerSlots:
        capacity = self._capacity
        reach, own = capacity.prompt_tokens, capacity.own_tokens
        if layer.is_sliding:
            reach, own = min(reach, layer.sliding_window - 1), min(own, layer.sliding_window)

        def zeros(slots: int, tokens: int, like: torch.Tensor) -> torch.Tensor:
            # Under autocast, keys may come in float32. Attention would round them in any case.
            return layer.values.new_zeros(slots, like.shape[1], tokens, like.shape[3])

        return LayerSlots(
            zeros(capacity.prompts, reach, layer.keys),
            zeros(capacity.prompts, reach, layer.values),
            zeros(capacity.rows, own, layer.keys),
            zeros(capacity.rows, own, layer.values),
            reach,
        )


def _check_is_known(source: Any) -> None:
    if type(source) is not cache_utils.DynamicCache:
        raise NotImplementedError(f"it keeps a cache of its own kind, {type(source).__name__}")
    for layer in source.layers:
        if type(layer) not in _KNOWN_LAYERS:
            raise NotImplementedError(f"its cache has layers of the kind {type(layer).__name__}")


def _states_of(layers: list[Any]) -> Iterator[torch.Tensor]:
    for layer in layers:
        for name in _STATE_NAMES:
            yield from (state for state in getattr(layer, name, {}).values() if state is not None)


def _with_states(layer: Any, change: Any) -> Any:
    """Returns a cache layer like `layer`, with `change` applied to each of its states."""
    if not isinstance(layer, cache_utils.LinearAttentionLayer):
        return layer
    changed = copy.copy(layer)
    for name in _STATE_NAMES:
        states = getattr(layer, name).items()
        setattr(changed, name, {at: None if one is None else change(one) for at, one in states})
    return changed
