"""Faster stand-ins for a model's layers while it samples.

A step has few rows, so on a CPU its time goes to reading weights and to the cost of each call. The
weights do not change during sampling, so a linear layer and its LoRA update can be one product with
a weight that is packed in the order in which the kernel reads it.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from core.engine.kernel_choice import kernels_in_use
from core.engine.kernels import FEW_ROWS, onednn_product, pack
from core.engine.layers import AdaptedLayer, faster_forward
from core.engine.patching import Patch
from core.engine.products import is_plain_cpu
from core.models.heads import unwrapped

# Packed weights are copies. They are freed when sampling ends, and layers past this stay unpacked.
MOST_PACKED_BYTES = 768 * 2**20
# Weights are packed only when at least this many rows are sampled at once. The memory estimate
# follows the same rule.
FEWEST_ROWS_TO_PACK = 8
_DELTA_RULE = "torch_recurrent_gated_delta_rule"


def stand_ins(model: Any, *, packs: bool) -> list[Patch]:
    """Returns the patches for a model's forward passes. They hold until its weights change."""
    # Skip layers whose `forward` accelerate has replaced in order to move tensors.
    modules = [module for module in model.modules() if not hasattr(module, "_hf_hook")]
    is_cpu = model.device.type == "cpu"
    packed = _packed_layers(model) if packs and is_cpu else {}
    forwards = ((module, packed.get(module) or faster_forward(module)) for module in modules)
    patches: list[Patch] = [(vars(m), "forward", forward) for m, forward in forwards if forward]
    files = (vars(sys.modules[name]) for name in {type(module).__module__ for module in modules})
    return patches + [
        (names, _DELTA_RULE, partial(_delta_rule_step, names[_DELTA_RULE]))
        for names in files
        if is_cpu and _DELTA_RULE in names
    ]


def _packed_layers(model: Any) -> dict[Any, Callable]:
    """Returns a `forward` for each linear layer of the language model that is worth packing."""
    if torch.is_autocast_enabled("cpu"):
        return {}
    inner, room = unwrapped(model), MOST_PACKED_BYTES
    forwards: dict[Any, Callable] = {}
    merged = set()
    for module in dict.fromkeys([*inner.get_decoder().modules(), inner.get_output_embeddings()]):
        adapter = AdaptedLayer.of(module)
        base = adapter.base if adapter else module
        if base in merged or not _is_worth_packing(base) or base.weight.nbytes > room:
            continue
        weight = base.weight
        if adapter:
            # In 16 bits a merge would round a small update away. The base is then packed alone.
            if weight.dtype != torch.float32 or module.disable_adapters or module.merged:
                continue
            up, down = adapter.up.weight.float(), adapter.down.weight.float()
            weight = torch.addmm(weight, up, down, alpha=adapter.scale)
            merged.add(base)
        room -= weight.nbytes
        forwards[module] = partial(onednn_product, weight=pack(weight), bias=base.bias)
    return forwards


def _is_worth_packing(layer: Any) -> bool:
    if type(layer) is not torch.nn.Linear or not is_plain_cpu(layer.weight):
        return False
    is_faster = kernels_in_use().of(layer.weight.dtype).few_rows == "onednn_packed"
    return is_faster and min(layer.weight.shape) > FEW_ROWS


def _delta_rule_step(stock: Callable, *inputs: torch.Tensor, **settings: Any) -> Any:
    """Runs the gated delta rule on one token, and updates the state S in place.

        S = exp(g) S;  S = S + beta k (v - S^T k)^T;  output = S^T q

    transformers' version makes five temporary copies of the state, which take most of a step.
    """
    state = settings.get("initial_state")
    is_usual = len(inputs) == 3 and settings.get("use_qk_l2norm_in_kernel")
    if not is_usual or inputs[0].shape[1] != 1 or state is None or state.dtype != torch.float32:
        return stock(*inputs, **settings)
    query, key, value = (tensor.transpose(1, 2).float() for tensor in inputs)
    decay, beta = (settings[name].float().mT[..., None] for name in ("g", "beta"))
    decay = decay.exp()
    with torch.autocast("cpu", enabled=False):
        both = torch.cat([query, key], dim=2)
        both *= (both.square().sum(dim=3, keepdim=True) + 1e-6).rsqrt_()
        both = both.repeat_interleave(value.shape[1] // key.shape[1], dim=1)
        read_by_query, read_by_key = (both @ state).mul_(decay).split(1, dim=2)
    query, key = both.split(1, dim=2)
    update = (value - read_by_key) * beta
    state.mul_(decay).addcmul_(key.mT, update)
    output = read_by_query.addcmul_((query * key).sum(dim=3, keepdim=True), update)
    return (output * query.shape[3] ** -0.5).transpose(1, 2).to(inputs[0].dtype), state
