"""LoRA layers that add their update inside a matrix product.

peft casts the input, writes the update, scales it and adds it: four passes over memory, and as many
again on the way back.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch.nn.functional import linear


def fused_forward(layer: torch.nn.Module) -> Callable | None:
    """What may stand in for this module's `forward`, if it is a plain LoRA layer."""
    if not isinstance(layer, LoraLayer) or len(layer.lora_A) != 1 or layer.lora_variant:
        return None
    [name] = layer.lora_A
    down, up, base = layer.lora_A[name], layer.lora_B[name], layer.base_layer
    is_linear = type(down) is torch.nn.Linear and up.bias is None
    if not is_linear or hasattr(layer, "parameter_name"):  # the latter adapts stacked experts
        return None
    return partial(_forward, layer, base, down, up, layer.lora_dropout[name], layer.scaling[name])


def _forward(
    layer: Any, base: Any, down: Any, up: Any, dropout: Any, scale: float, inputs: torch.Tensor
) -> torch.Tensor:
    if layer.disable_adapters:
        return base(inputs)
    rows = inputs.reshape(-1, inputs.shape[-1])
    drops = dropout.training and getattr(dropout, "p", 0)
    if type(base) is torch.nn.Linear and not drops and not _trains(base.weight, base.bias):
        cast = [tensor.to(base.weight.dtype) for tensor in (rows, down.weight, up.weight)]
        outputs = _Adapted.apply(*cast, base.weight, base.bias, scale)
    else:
        outputs = base(rows)
        low = linear(dropout(rows).to(outputs.dtype), down.weight.to(outputs.dtype))
        outputs = torch.addmm(outputs, low, up.weight.to(outputs.dtype).T, alpha=scale)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _trains(*parameters: torch.Tensor | None) -> bool:
    return any(parameter is not None and parameter.requires_grad for parameter in parameters)


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        rows, down, up, weight, bias, ctx.scale = inputs
        low = linear(rows, down).mul_(ctx.scale)
        ctx.save_for_backward(rows, down, up, weight, low)
        return linear(rows, weight, bias).addmm_(low, up.T)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        rows, down, up, weight, low = ctx.saved_tensors
        of_low = (gradient @ up).mul_(ctx.scale)
        of_rows = (gradient @ weight).addmm_(of_low, down) if ctx.needs_input_grad[0] else None
        return of_rows, of_low.T @ rows, gradient.T @ low, None, None, None
