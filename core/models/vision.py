"""What a model needs in order to read images, as its own modules and signatures tell it."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from core.models.heads import unwrapped
from core.models.parts import towers

Tensors = dict[str, torch.Tensor]
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


def why_no_images(model: Any) -> str | None:
    """Returns the reason that a model, or its skeleton, cannot be given images, if there is one."""
    model = unwrapped(model)
    if getattr(model.config, "vision_config", None) is None:
        return "it has no vision tower"
    backbone = model.base_model
    takes_features = "mm_encoder_outputs" in inspect.signature(type(backbone).forward).parameters
    if not (takes_features and hasattr(backbone, "get_image_features")):
        return f"{type(model).__name__} takes no image features that were computed beforehand"
    if getattr(model.config, "image_token_id", None) is None:
        return "its config names no token that stands for an image"
    return None


def vision_modules(model: Any) -> list[str]:
    """Returns the names of the vision tower and of its projector into the language model."""
    return [name for name in towers(model) if "audio" not in name.lower()]


def vision_parameters(model: Any) -> list[torch.nn.Parameter]:
    """Returns the weights of the vision tower and its projector, with any adapter's on them."""
    model = unwrapped(model)
    return [p for name in vision_modules(model) for p in model.get_submodule(name).parameters()]


def vision_linear_layers(model: Any) -> list[str]:
    """Returns the names of the plain linear layers in the vision tower and its projector."""
    inside = vision_modules(model)
    named = (
        pair for name in inside for pair in model.get_submodule(name).named_modules(prefix=name)
    )
    return [name for name, layer in named if type(layer) is torch.nn.Linear]


def token_types(backbone: Any, is_image: torch.Tensor) -> Tensors:
    """Returns the input that tells a model which tokens are an image's, if it takes one.

    Qwen derives its positions from it, and Gemma its attention mask.
    """
    return named_by(type(backbone).forward, dict.fromkeys(_TOKEN_TYPES, is_image.long()))


def for_tower(backbone: Any, inputs: Tensors) -> Tensors:
    """Returns a processor's tensors on the model's device, with the pixels in its precision."""
    return {
        name: tensor.to(backbone.device, backbone.dtype if tensor.is_floating_point() else None)
        for name, tensor in inputs.items()
    }


def named_by(function: Callable, inputs: Tensors) -> Tensors:
    """Returns those of the inputs that the function has a parameter for."""
    names = inspect.signature(function).parameters
    return {name: tensor for name, tensor in inputs.items() if name in names}
