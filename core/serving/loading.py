"""Keeping one base model loaded, and putting each adapter on a copy that shares its weights.

peft's own way of taking an adapter off leaves behind what it did to the base: trained biases, a
grown embedding, a replaced head. A copy is thrown away whole.
"""

import copy
import gc
from typing import Any

import torch
from transformers import PreTrainedModel

from core.evaluation.reward_model import RewardModel
from core.models import sources
from core.models.loading import grow_embedding, load_base
from core.models.lora import load_adapter
from core.serving.finding import Model
from core.spec.weights import Dtype


def load_weights(model: Model, dtype: Dtype, device: str) -> Any:
    """What stays loaded from one adapter to the next."""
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
    )


class Loader:
    def __init__(self) -> None:
        self._base_key: object = None
        self._ready_key: object = None
        self._ready_for: Model | None = None
        self._base = self._ready = None

    def load(self, model: Model, dtype: Dtype, device: str) -> Any:
        """The model with its own adapter and no trace of another, or an error."""
        key = (model.base_key, dtype, device)
        if self._ready_for is model and self._ready_key == key:
            return self._ready
        # Nothing counts as loaded until all has gone well.
        base: Any = self._base if self._base_key == key else None
        self._base_key = self._base = self._ready = self._ready_for = None
        gc.collect()  # a model is full of cycles, and the next must not load beside it
        if base is None:
            base = load_weights(model, dtype, device)
        ready, is_intact = (base, False) if model.start.head == "score" else _adapted(base, model)
        if is_intact:
            self._base_key, self._base = key, base
        self._ready, self._ready_for, self._ready_key = ready, model, key
        return ready


def _adapted(base: PreTrainedModel, model: Model) -> tuple[Any, bool]:
    """And whether the base is as it was. An adapter that brings its own embedding writes it over
    the shared one."""
    adapted = _sharing_weights(base)
    grow_embedding(adapted, model.embedding_rows)  # into new memory
    writes = [weight._version for weight in base.parameters()]
    if model.start.adapter:
        folder = sources.with_weights(model.start.adapter)
        adapted = load_adapter(adapted, folder, trainable=False)
    return adapted.eval(), writes == [weight._version for weight in base.parameters()]


def _sharing_weights(base: PreTrainedModel) -> PreTrainedModel:
    """New modules and parameters over the same matrices. Biases and norms are small, and copied."""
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
