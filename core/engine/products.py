"""Matrix products by the fastest kernel that the machine has. On a GPU they are torch's own."""

from typing import Any

import torch

from core.engine.kernel_choice import kernels_in_use
from core.engine.kernels import FEW_ROWS, KERNELS, KernelName

# Below this many multiplications, calling another kernel costs more than it saves.
SMALL_PRODUCT = 2**18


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
    return KERNELS[kernel_for(rows, weight)](rows, weight, bias)


def add_product(
    outputs: torch.Tensor, rows: torch.Tensor, weight: torch.Tensor, scale: float = 1.0
) -> torch.Tensor:
    """Adds `scale * rows @ weight.T` to `outputs` in place, where no gradient is needed."""
    if is_plain_cpu(weight) and kernel_for(rows, weight) == "widened":
        return outputs.add_(product(rows, weight), alpha=scale)
    return outputs.addmm_(rows, weight.T, alpha=scale)


def kernel_for(rows: torch.Tensor, weight: torch.Tensor) -> KernelName:
    """Returns the kernel that `product` uses for these matrices on a CPU."""
    if len(rows) * weight.numel() < SMALL_PRODUCT or rows.dtype != weight.dtype:
        return "torch"
    kernels = kernels_in_use().of(weight.dtype)
    is_sampling_step = len(rows) <= FEW_ROWS and weight.is_contiguous()
    return kernels.few_rows if is_sampling_step else kernels.many_rows


def is_plain_cpu(weight: torch.Tensor) -> bool:
    """Returns whether any kernel can read the weight. Quantised and sharded ones are subclasses."""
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
