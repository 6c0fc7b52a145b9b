"""Training a model whose layers are spread over several GPUs."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from accelerate.utils import send_to_device

from core.models.heads import unwrapped


def connect_devices(model: torch.nn.Module) -> None:
    """Adds the moves between GPUs that accelerate, peft and TRL leave out."""
    for module in model.modules():
        # accelerate moves the input of the layer that it placed, but not that of its adapter.
        hook = getattr(getattr(module, "base_layer", None), "_hf_hook", None)
        if (device := getattr(hook, "execution_device", None)) is not None:
            module.register_forward_pre_hook(partial(_move_inputs, device))
    inner = unwrapped(model)
    inner.base_model.register_forward_hook(partial(_move_router_logits, _device_of_head(inner)))


def on_device_of_head(model: Any) -> AbstractContextManager[Any]:
    """Makes the output head's GPU the current one, since Triton launches TRL's kernels there."""
    device = _device_of_head(model)
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _device_of_head(model: Any) -> torch.device:
    head = model.get_output_embeddings()
    return next((model if head is None else head).parameters()).device


def _move_inputs(device: Any, _module: torch.nn.Module, inputs: tuple) -> tuple:
    return send_to_device(inputs, device)


def _move_router_logits(device: Any, _module: torch.nn.Module, _inputs: Any, outputs: Any) -> None:
    """Moves the routers' logits to the head's GPU, where TRL adds their loss to the head's."""
    if getattr(outputs, "router_logits", None) is not None:
        outputs.router_logits = send_to_device(outputs.router_logits, device)
