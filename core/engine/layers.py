"""Faster replacements for layers' `forward`: the same arithmetic in fewer passes over memory.

peft casts a LoRA layer's input, writes the update, scales it and adds it. Here the update is added
inside a matrix product, and every product uses the fastest kernel that the machine has.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from peft.tuners.lora import LoraLayer
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP

from core.engine.norms import faster_norm, has_code_of
from core.engine.products import add_product, linear, product

_Gradients = tuple[torch.Tensor | None, ...]


def faster_forward(module: torch.nn.Module) -> Callable | None:
    """Returns a stand-in for the module's `forward`, if there is one for its kind."""
    if adapter := AdaptedLayer.of(module):
        return adapter.forward
    if adapter := mlp_adapter(module):
        return partial(_gated_mlp, module, adapter)
    if type(module) is torch.nn.Linear:
        return partial(_linear_layer, module)
    return faster_norm(module)


def _linear_layer(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return linear(inputs, layer.weight, layer.bias)


@dataclass(frozen=True)
class AdaptedLayer:
    """A LoRA layer. `down` is its matrix A and `up` is B. In the methods, `low` is A's output."""

    layer: Any
    base: Any
    down: Any
    up: Any
    dropout: Any
    scale: float

    @classmethod
    def of(cls, layer: Any) -> Self | None:
        """Returns the adapter of a linear layer that has one plain LoRA adapter."""
        if not isinstance(layer, LoraLayer) or len(layer.lora_A) != 1 or layer.lora_variant:
            return None
        [name] = layer.lora_A
        down, up = layer.lora_A[name], layer.lora_B[name]
        is_linear = type(down) is torch.nn.Linear and up.bias is None
        if not is_linear or hasattr(layer, "parameter_name"):  # the latter adapts stacked experts
            return None
        return cls(layer, layer.base_layer, down, up, layer.lora_dropout[name], layer.scaling[name])

    @property
    def drops(self) -> bool:
        return self.dropout.training and getattr(self.dropout, "p", 0) > 0

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        if self.layer.disable_adapters:
            return self.base(inputs)
        rows, base = inputs.flatten(0, -2), self.base
        if torch.is_grad_enabled() and not self.drops and _is_frozen_linear(base):
            cast = [t.to(base.weight.dtype) for t in (rows, self.down.weight, self.up.weight)]
            outputs = _Adapted.apply(*cast, base.weight, base.bias, self.scale)
        else:
            outputs = base(rows)
            dropped = (self.dropout(rows) if self.drops else rows).to(outputs.dtype)
            outputs = self.add(outputs, linear(dropped, self.down.weight.to(outputs.dtype)))
        return outputs.unflatten(0, inputs.shape[:-1])

    def add(self, outputs: torch.Tensor, low: torch.Tensor) -> torch.Tensor:
        """Adds the update to the base layer's outputs."""
        low, up = low.to(outputs.dtype), self.up.weight.to(outputs.dtype)
        if not torch.is_grad_enabled():
            return add_product(outputs, low, up, self.scale)
        if outputs.is_cpu:
            return outputs + linear(low * self.scale, up)
        return outputs.addmm(low, up.T, alpha=self.scale)


class _Adapted(torch.autograd.Function):
    """A frozen linear layer with its LoRA update."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> torch.Tensor:
        rows, down, up, weight, bias, ctx.scale = inputs
        low = product(rows, down).mul_(ctx.scale)
        ctx.save_for_backward(rows, down, up, weight, low)
        return add_product(product(rows, weight, bias), low, up)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> _Gradients:
        rows, down, up, weight, low = ctx.saved_tensors
        of_low = product(gradient, up.T).mul_(ctx.scale)
        of_up = product(low.T, gradient.T).T  # a wide result is computed faster than a tall one
        of_rows = None
        if ctx.needs_input_grad[0]:
            of_rows = add_product(product(gradient, weight.T), of_low, down.T)
        return of_rows, product(of_low.T, rows.T), of_up, None, None, None


def mlp_adapter(module: Any) -> AdaptedLayer | None:
    """Returns the adapter on an MLP's last layer, if the MLP's code is Llama's, as most are."""
    is_known = has_code_of(module, LlamaMLP.forward) and not [*module.act_fn.parameters()]
    return AdaptedLayer.of(module.down_proj) if is_known else None


def _gated_mlp(mlp: Any, adapter: AdaptedLayer, inputs: torch.Tensor) -> torch.Tensor:
    if adapter.drops or adapter.layer.disable_adapters or not torch.is_grad_enabled():
        return type(mlp).forward(mlp, inputs)
    rows = inputs.flatten(0, -2)
    gate, up = mlp.gate_proj(rows), mlp.up_proj(rows)
    hidden, low = _Gated.apply(gate, up, adapter.down.weight.to(gate.dtype), mlp.act_fn)
    return adapter.add(adapter.base(hidden), low).unflatten(0, inputs.shape[:-1])


class _Gated(torch.autograd.Function):
    """Computes activation(gate) * up, and its product with the next layer's LoRA matrix A.

    The MLP's four wide tensors are most of a layer's memory. This keeps two of them, and recomputes
    the others in the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up, down, ctx.activation = inputs
        ctx.save_for_backward(gate, up, down)
        active = ctx.activation(gate)
        hidden = active.mul_(up) if _is_silu(ctx.activation) else active * up
        return hidden, product(hidden, down)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> _Gradients:
        (gate, up, down), (of_hidden, of_low) = ctx.saved_tensors, gradients
        # Only the base layer reads `hidden`, so nothing else holds its gradient.
        of_hidden = add_product(of_hidden.to(up.dtype), of_low, down.T)
        if _is_silu(ctx.activation) and gate.is_cpu and gate.dtype == torch.float32:
            # The sigmoid is the costly part on a CPU, so the activation and its derivative share
            # one.
            sigmoid = gate.sigmoid()
            active = gate * sigmoid
            hidden = active * up
            of_down = product(of_low.T, hidden.T)
            of_gate = hidden.lerp_(up, sigmoid).mul_(of_hidden)
        else:
            with torch.enable_grad():
                gate = gate.detach().requires_grad_()
                active = ctx.activation(gate)
            of_down = product(of_low.T, (active * up).to(of_low.dtype).T)
            [of_gate] = torch.autograd.grad(active, gate, of_hidden * up)
        return of_gate, of_hidden.mul_(active), of_down, None


def _is_silu(activation: Any) -> bool:
    return type(activation) in (SiLUActivation, torch.nn.SiLU)


def _is_frozen_linear(layer: Any) -> bool:
    if type(layer) is not torch.nn.Linear:
        return False
    return not layer.weight.requires_grad and (layer.bias is None or not layer.bias.requires_grad)
