"""Finds what a model's layers keep for the backward pass, by running them on the meta device.

Nothing is computed there and no memory is used, but autograd still says what it would save.
Attention itself is left out, since what it keeps depends on the kernel and on the row's length.
"""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AttentionInterface, PreTrainedConfig, PreTrainedModel, logging

from core.engine.patching import applied
from core.engine.recurrent.stand_ins import TREE_ARGUMENT, TreeIndices, stand_ins
from core.engine.support import recurrent_layers
from core.engine.tree import PrefixTree
from core.models.modules import weighted_modules
from core.models.parts import layer_names

# Whole chunks for layers that work in chunks, as linear attention and Mamba do.
TOKENS = 256
_ATTENTION = "tunery_trace"


@dataclass
class Kept:
    """The memory that one layer keeps for one token until the backward pass."""

    numbers: float = 0  # in the precision of the weights
    other_bytes: float = 0  # in float32 whatever the precision, or as integers

    def bytes(self, size: int) -> float:
        return size * self.numbers + self.other_bytes


@dataclass
class Layer:
    kept: Kept = field(default_factory=Kept)
    linear_inputs: float = 0  # the numbers in its linear layers' distinct inputs
    heads: int = 0  # these three are 0 without softmax attention
    queries: int = 0
    keys: int = 0


def trace_layers(
    skeleton: PreTrainedModel, *, trains_weights: bool, on_tree: bool = False
) -> list[Layer]:
    """Returns an entry for each of the language model's layers. It raises whatever they raise.

    With `on_tree`, recurrent layers run as they do on the fast path.
    """
    model, recorder = _recorded_copy(skeleton)
    model.requires_grad_(trains_weights)
    model.get_input_embeddings().register_forward_hook(_with_gradient)
    hooks = torch.autograd.graph.saved_tensors_hooks(recorder.save, lambda tensor: tensor)
    tree = {TREE_ARGUMENT: TreeIndices(PrefixTree.of([np.arange(TOKENS)]))} if on_tree else {}
    with torch.enable_grad(), hooks, applied(stand_ins(model) if on_tree else []):
        _run(model, use_cache=False, **tree)
    return recorder.layers


def _with_gradient(_: Any, __: Any, output: torch.Tensor) -> torch.Tensor:
    return output.detach().requires_grad_().clone()


@torch.no_grad()
def state_bytes(skeleton: PreTrainedModel) -> int:
    """Returns what the recurrent layers hold for one sequence while it is sampled."""
    if not recurrent_layers(skeleton):
        return 0
    model, recorder = _recorded_copy(skeleton)
    outputs = _run(model, use_cache=True)
    cache = outputs.get("past_key_values") or outputs.get("cache_params")
    held: dict[int, int] = {}  # only the first layer of each kind has run
    for layer, entry in zip(recorder.layers, getattr(cache, "layers", []), strict=False):
        states = [value for name, value in vars(entry).items() if name.endswith("_states")]
        tensors = [tensor for tensor in tree_leaves(states) if isinstance(tensor, torch.Tensor)]
        held.setdefault(id(layer), sum(4 * tensor.numel() for tensor in tensors))
    return sum(held.get(id(layer), 0) for layer in recorder.layers)


def _recorded_copy(skeleton: PreTrainedModel) -> tuple[PreTrainedModel, "_Recorder"]:
    model = copy.deepcopy(skeleton).to(torch.bfloat16).eval()
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), PreTrainedConfig):
            config._experts_implementation_internal = "grouped_mm"
            if _has_interface(model):
                config._attn_implementation_internal = _ATTENTION
    recorder = _Recorder(model)
    for layer in layers_of(model):
        layer.forward = partial(recorder.run, _signature(layer), layer.forward)
    for name, kind in weighted_modules(model).items():
        if kind == "linear":
            model.get_submodule(name).register_forward_pre_hook(recorder.note_input)
    AttentionInterface.register(_ATTENTION, recorder.attend)
    return model, recorder


def _has_interface(model: PreTrainedModel) -> bool:
    decoder = model.get_decoder()
    owner = decoder if isinstance(decoder, PreTrainedModel) else model
    return bool(owner._can_set_attn_implementation())


def _run(model: PreTrainedModel, **options: Any) -> Any:
    ids = torch.zeros(1, TOKENS, dtype=torch.long, device="meta")
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()  # it would say that no fast kernel serves the meta device
    try:
        with warnings.catch_warnings(action="ignore"), _AnyValue():
            return model.base_model(input_ids=ids, **options)
    finally:
        logging.set_verbosity(verbosity)


def layers_of(model: PreTrainedModel) -> list[torch.nn.Module]:
    return [model.get_submodule(name) for name in layer_names(model)]


def _signature(layer: torch.nn.Module) -> Any:
    """Returns a key that is equal for layers which keep the same, so only the first is run."""
    flags = [[v for v in vars(m).values() if isinstance(v, bool | str)] for m in layer.modules()]
    return str((flags, [(name, p.shape) for name, p in layer.named_parameters()]))


class _Recorder:
    def __init__(self, model: PreTrainedModel) -> None:
        self.layers: list[Layer] = []
        self._current: Layer | None = None
        self._known: dict[Any, tuple[Layer, Any]] = {}
        # Held, so that no other storage takes the id of one that has been counted.
        storages = (tensor.untyped_storage() for tensor in (*model.parameters(), *model.buffers()))
        self._counted = {id(storage): storage for storage in storages}
        self._inputs: dict[int, Any] = {}

    def run(self, signature: Any, forward: Callable, *arguments: Any, **options: Any) -> Any:
        if signature not in self._known:
            self._current = layer = Layer()
            self._known[signature] = layer, forward(*arguments, **options)
            self._current = None
        layer, output = self._known[signature]
        self.layers.append(layer)
        return output

    def save(self, tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        if self._current is not None and id(storage) not in self._counted:
            self._counted[id(storage)] = storage
            if tensor.dtype == torch.bfloat16:
                self._current.kept.numbers += storage.nbytes() / 2 / TOKENS
            else:
                self._current.kept.other_bytes += storage.nbytes() / TOKENS
        return tensor

    def note_input(self, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        storage = inputs[0].untyped_storage()
        if self._current is not None and id(storage) not in self._inputs:
            self._inputs[id(storage)] = storage
            self._current.linear_inputs += inputs[0].numel() / TOKENS

    def attend(
        self, _: Any, query: Any, key: Any, value: Any, *__: Any, **___: Any
    ) -> tuple[torch.Tensor, None]:
        batch, heads, tokens, size = query.shape
        if self._current is not None:
            self._current.heads = heads
            self._current.queries += heads * size
            self._current.keys += key.shape[1] * (key.shape[3] + value.shape[3]) // 2
        output = query.new_empty(batch, tokens, heads, value.shape[3]).requires_grad_()
        storage = output.untyped_storage()  # attention keeps it, so the next layer need not
        self._counted[id(storage)] = self._inputs[id(storage)] = storage
        return output, None


class _AnyValue(TorchDispatchMode):
    """Gives 0 to code that reads a meta tensor's value, as a check of a mask or a length does."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype).item()
        return op(*args, **kwargs or {})
