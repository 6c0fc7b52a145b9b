"""Keeping one base model loaded, and putting each adapter on a copy that shares its weights.

peft's own way of taking an adapter off leaves behind what it did to the base: trained biases, a
grown embedding, a replaced head. A copy is thrown away whole.
"""

import copy
import gc
from itertools import accumulate
from typing import Any

import torch
from transformers import PreTrainedModel

from core.graders.reward_model import RewardModel
from core.models import sources
from core.models.loading import grow_embedding, load_base
from core.models.lora import has_plain_start, load_adapter
from core.serving.finding import Model
from core.serving.sizing import own_bytes, spare_bytes
from core.spec.weights import Dtype

SPARE_ADAPTERS = 3


def load_weights(model: Model, dtype: Dtype, device: str) -> Any:
    """Loads the weights that stay loaded between adapters: the base, or a whole reward model."""
    start = model.start
    if start.head == "score":
        return RewardModel(start, dtype, device)
    return load_base(
        start.base,
        dtype=dtype,
        device=device,
        attention=model.attention,
        quantization=start.adapter_quantization,
        config_overrides=start.config_overrides,
        head=start.head,
    )


class Loader:
    def __init__(self) -> None:
        self._key: object = None
        self._base: Any = None
        self._ready: list[tuple[Model, Any]] = []  # most recently used first

    def load(self, model: Model, dtype: Dtype, device: str) -> Any:
        """Returns the model with its own adapter and no trace of another. Reuses the base."""
        key = (model.base_key, dtype, device)
        # Clear the state first, so that a failure leaves nothing marked as loaded.
        base, ready = (self._base, self._ready) if self._key == key else (None, [])
        self._key, self._base, self._ready = None, None, []
        loaded = next((module for each, module in ready if each is model), None)
        ready = _worth_keeping([pair for pair in ready if pair[0] is not model], model, dtype)
        if loaded is None:
            ready = [] if base is None else ready
            gc.collect()  # free the last model, which has reference cycles, before loading the next
            loaded = base = load_weights(model, dtype, device) if base is None else base
            if model.start.head != "score":
                loaded, is_intact = _adapted(base, model)
                base, ready = (base, ready) if is_intact else (None, [])
        self._key, self._base, self._ready = key, base, [(model, loaded), *ready]
        return loaded


def _worth_keeping(
    ready: list[tuple[Model, Any]], model: Model, dtype: Dtype
) -> list[tuple[Model, Any]]:
    totals = accumulate(own_bytes(each, dtype) for each, _ in ready[:SPARE_ADAPTERS])
    return ready[: sum(total <= spare_bytes(model) for total in totals)]


def _adapted(base: PreTrainedModel, model: Model) -> tuple[Any, bool]:
    """Returns a copy of the base with the adapter on it, and whether the base is unchanged.

    An adapter that brings its own embedding overwrites the shared one, and OLoRA subtracts its
    initial update from the base's matrices.
    """
    adapted = _sharing_weights(base)
    grow_embedding(adapted, model.embedding_rows)  # into new memory
    writes, is_plain = [weight._version for weight in base.parameters()], True
    if model.start.adapter:
        folder = sources.with_weights(model.start.adapter)
        # peft runs the adapter's initialisation again, through `.data`, and `_version` does not
        # count those writes.
        is_plain = has_plain_start(folder)
        adapted = load_adapter(adapted, folder, trainable=False)
    return adapted.eval(), is_plain and writes == [weight._version for weight in base.parameters()]


def _sharing_weights(base: PreTrainedModel) -> PreTrainedModel:
    """Returns a copy of the model that shares its matrices. Small tensors are really copied."""
    shared: dict[int, Any] = {}
    for weight in base.parameters():
        if type(weight) is not torch.nn.Parameter:  # quantised
            shared[id(weight)] = weight
        elif weight.dim() > 1:
            shared[id(weight)] = torch.nn.Parameter(weight.detach(), requires_grad=False)
    for layer in base.modules():
        # bitsandbytes moves a layer's scales between its weight and these.
        for state in (getattr(layer, name, None) for name in ("state", "quant_state")):
            if state is not None:
                shared[id(state)] = state
    return copy.deepcopy(base, shared)
