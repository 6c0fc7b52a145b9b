"""A frozen RMS norm on a CPU, in fewer passes over memory and with less kept for the backward pass.

It keeps its output, which the adapted layers after it keep anyway, and not its input.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from core.engine.products import is_plain_cpu

# The backward pass recovers the normalised input by dividing the output by the scale. If a scale is
# smaller than this, the input is kept instead.
LEAST_SCALE = 1e-6


def has_code_of(module: Any, known: Callable) -> bool:
    """Returns whether a module's method is a copy of a known one, as it is in many families."""
    code = getattr(getattr(type(module), known.__name__, None), "__code__", None)
    if code is None:
        return False
    own, theirs = (
        (c.co_code, c.co_names, [v for v in c.co_consts if not isinstance(v, str | None)])
        for c in (code, known.__code__)
    )
    return own == theirs


def faster_norm(module: Any) -> Callable | None:
    """Returns a stand-in for the `forward` of an RMS norm, if the module is one that it knows."""
    if has_code_of(module, LlamaRMSNorm.forward):
        return partial(_normalize, module, module.variance_epsilon, False)
    if has_code_of(module, Gemma2RMSNorm.forward) and has_code_of(module, Gemma2RMSNorm._norm):
        return partial(_normalize, module, module.eps, True)
    return None


def _normalize(norm: Any, epsilon: float, adds_one: bool, inputs: torch.Tensor) -> torch.Tensor:
    weight = norm.weight
    if weight.requires_grad or not is_plain_cpu(weight) or inputs.dtype != weight.dtype:
        return type(norm).forward(norm, inputs)
    scale = weight.float() + 1 if adds_one else weight
    if torch.is_grad_enabled() and inputs.requires_grad:
        return _Norm.apply(inputs, scale, epsilon)
    return _scaled(inputs, _inverse_rms(inputs, epsilon), scale)


def _inverse_rms(inputs: torch.Tensor, epsilon: float) -> torch.Tensor:
    """Returns 1 / RMS of each row, rounded exactly as the model's own code rounds it.

    A frozen reference model then gives the same values as a trained copy.
    """
    return inputs.float().square().mean(dim=-1, keepdim=True).add_(epsilon).rsqrt_()


def _scaled(inputs: torch.Tensor, inverse: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    """Normalises and scales the inputs, rounding where the model's own code does.

    That is before a 16-bit scale, and after a float32 one.
    """
    return (inputs * inverse).to(scale.dtype).mul_(scale).to(inputs.dtype)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, scale: torch.Tensor, epsilon: float
    ) -> torch.Tensor:
        inverse = _inverse_rms(inputs, epsilon)
        outputs = _scaled(inputs, inverse, scale)
        ctx.keeps_outputs = inputs.dtype != torch.float16 and bool(scale.abs().min() > LEAST_SCALE)
        ctx.save_for_backward(outputs if ctx.keeps_outputs else inputs, inverse, scale)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        kept, inverse, scale = ctx.saved_tensors
        unit = kept * (scale.float().reciprocal() if ctx.keeps_outputs else inverse)
        of_unit = gradient * scale.float()
        along = (of_unit * unit).mean(dim=-1, keepdim=True)
        return of_unit.addcmul_(unit, along, value=-1).mul_(inverse).to(kept.dtype), None, None
