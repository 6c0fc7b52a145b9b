"""The frozen gated RMS norm that follows a gated delta scan, keeping only its two inputs."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from core.engine.norms import has_code_of


def faster_gated_norm(module: Any) -> Callable | None:
    """Returns a stand-in for the module's `forward`, if it is a norm of the known kind."""
    if getattr(module, "activation", None) != "silu":
        return None
    # This file imports flash-linear-attention, which starts CUDA, so the fork server must not.
    from transformers.models.qwen3_next.modeling_qwen3_next import Qwen3NextRMSNormGated

    is_known = has_code_of(module, Qwen3NextRMSNormGated.forward)
    return partial(_normalize, module) if is_known else None


def _normalize(norm: Any, states: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
    if norm.weight.requires_grad:
        return type(norm).forward(norm, states, gate)
    return _GatedNorm.apply(norm, states, gate)


class _GatedNorm(torch.autograd.Function):
    """weight * states / rms(states) * silu(gate)"""

    @staticmethod
    def forward(ctx: Any, norm: Any, states: torch.Tensor, gate: torch.Tensor) -> torch.Tensor:
        ctx.epsilon = norm.variance_epsilon
        ctx.save_for_backward(states, gate, norm.weight)
        return type(norm).forward(norm, states, gate)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        states, gate, weight = (tensor.float() for tensor in ctx.saved_tensors)
        inverse = states.square().mean(dim=-1, keepdim=True).add_(ctx.epsilon).rsqrt_()
        unit, of_product, sigmoid = states * inverse, gradient * weight, gate.sigmoid()
        active = gate * sigmoid
        of_unit = of_product * active
        along = (of_unit * unit).mean(dim=-1, keepdim=True)
        slope = active.lerp_(sigmoid.new_ones(()), sigmoid)
        of_gate = of_product.mul_(unit).mul_(slope)
        return None, of_unit.addcmul_(unit, along, value=-1).mul_(inverse), of_gate
