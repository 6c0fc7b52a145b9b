"""Matrix products by the fastest kernel that the machine has. On a GPU they are torch's own."""

from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from core.engine.kernel_choice import kernels_in_use
from core.engine.kernels import FEW_ROWS, KERNELS, KernelName, pack

# Below this many multiplications, calling another kernel costs more than it saves.
SMALL_PRODUCT = 2**18
MOST_PACKED_BYTES = 2**29


class _Packed(NamedTuple):
    weight: torch.Tensor
    of_values: tuple[int, int]


_packed = WeakIdKeyDictionary()


def linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Does what `torch.nn.functional.linear` does, with gradients and under autocast too."""
    if not is_plain_cpu(weight):
        return torch.nn.functional.linear(inputs, weight, bias)
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        inputs, weight = inputs.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    rows = inputs.reshape(-1, inputs.shape[-1])
    if not torch.is_grad_enabled():
        outputs = product(rows, weight, bias)
    elif kernel_for(rows, weight) == "torch":
        return torch.nn.functional.linear(inputs, weight, bias)
    else:
        outputs = _Linear.apply(rows, weight, bias)
    return outputs if inputs.ndim == 2 else outputs.view(*inputs.shape[:-1], len(weight))


def product(
    rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns `rows @ weight.T + bias` for matrices of one precision, where no gradient is needed.

    For `rows @ matrix`, pass `matrix.T`, which is not copied.
    """
    if not is_plain_cpu(weight):
        return torch.nn.functional.linear(rows, weight, bias)
    name = kernel_for(rows, weight)
    packed = _packed.get(weight) if name.startswith("onednn") else None
    if packed and packed.of_values == _values_of(weight):
        weight = packed.weight
    return KERNELS[name](rows, weight, bias)


def add_product(
    outputs: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor, scale: float = 1.0
) -> torch.Tensor:
    """Adds `scale * rows @ weight.T` to `outputs` in place, where no gradient is needed."""
    if is_plain_cpu(weight) and kernel_for(rows, weight) == "widened":
        return outputs.add_(product(rows, weight), alpha=scale)
    return outputs.addmm_(rows, weight.T, alpha=scale)


def kernel_for(rows: torch.Tensor, weight: torch.Tensor) -> KernelName:
    if len(rows) * weight.numel() < SMALL_PRODUCT or rows.dtype != weight.dtype:
        return "torch"
    kernels = kernels_in_use().of(weight.dtype)
    is_sampling_step = len(rows) <= FEW_ROWS and weight.is_contiguous()
    return kernels.few_rows if is_sampling_step else kernels.many_rows


def pack_weights(model: torch.nn.Module) -> None:
    """Packs a model's frozen linear weights for sampling, where that makes it faster.

    A packed weight is a copy, which lives as long as the weight does, so only the first
    `MOST_PACKED_BYTES` are packed. Calling this again packs only weights that have changed.
    """
    room = MOST_PACKED_BYTES
    for layer in model.modules():
        if type(layer) is not torch.nn.Linear or not _is_worth_packing(weight := layer.weight):
            continue
        if weight.nbytes <= room:
            room -= weight.nbytes
            if weight not in _packed or _packed[weight].of_values != _values_of(weight):
                _packed[weight] = _Packed(pack(weight), _values_of(weight))


def _is_worth_packing(weight: torch.Tensor) -> bool:
    if weight.requires_grad or not is_plain_cpu(weight) or min(weight.shape) <= FEW_ROWS:
        return False
    return kernels_in_use().of(weight.dtype).few_rows == "onednn_packed"


def _values_of(weight: torch.Tensor) -> tuple[int, int]:
    """Returns what changes when a weight is written in place, or is given other storage."""
    return weight.data_ptr(), 0 if weight.is_inference() else weight._version


def is_plain_cpu(weight: torch.Tensor) -> bool:
    """Quantised and sharded weights are subclasses, which only torch's own operations know."""
    return type(weight) in (torch.Tensor, torch.nn.Parameter) and weight.is_cpu


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        return product(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        for_rows, for_weight, for_bias = ctx.needs_input_grad
        return (
            product(gradient, weight.T) if for_rows else None,
            product(gradient.T, rows.T) if for_weight else None,
            gradient.sum(dim=0) if for_bias else None,
        )
