"""The memory and arithmetic of a vision tower, from its layers' widths and the largest image."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from core.engine.vision import MOST_KEPT_BYTES
from core.models.vision import Tensors, vision_modules, vision_parameters
from core.spec.data_summary import ImageSummary


@dataclass(frozen=True)
class Tower:
    """A vision tower with its projector, and the images that a job gives it."""

    parameters: int
    trains: bool
    hidden: int
    layer_widths: list[int]  # of each layer: the numbers that its linear layers read and write
    # The next four describe the largest image.
    pixel_bytes: int
    patches: int
    tiles: int  # patches attend within their tile
    slots: int
    all_slots: int  # of the job's distinct images together

    @classmethod
    def of(
        cls, model: PreTrainedModel, largest: Tensors, images: ImageSummary, *, trains: bool
    ) -> Self:
        """`largest` is the processor's output for the largest image."""
        config, pixels = model.config.vision_config, largest["pixel_values"]
        side = getattr(config, "patch_size", 16)
        frames = getattr(config, "temporal_patch_size", 1)
        towers = [model.get_submodule(name) for name in vision_modules(model)]
        layers = [
            m for t in towers for m in t.modules() if isinstance(m, GradientCheckpointingLayer)
        ]
        return cls(
            parameters=sum(weight.numel() for weight in vision_parameters(model)),
            trains=trains,
            hidden=getattr(config, "hidden_size", 0),
            layer_widths=[_width(layer) for layer in layers or towers],
            pixel_bytes=sum(tensor.nbytes for tensor in largest.values()),
            patches=max(pixels.numel() // (3 * side**2 * frames), 1),
            tiles=pixels.shape[1] if pixels.dim() == 5 else 1,
            slots=images.most_tokens,
            all_slots=min(images.tokens, images.distinct * images.most_tokens),
        )

    def working_bytes(self, size: int) -> float:
        """Returns what encoding the largest image needs for a moment, with `size`-byte numbers."""
        mask = (size + 1) * self.patches**2 / self.tiles
        return 2 * self.pixel_bytes + size * self.patches * max(self.layer_widths) + mask

    def kept_bytes(self, size: int, tokens: int, *, checkpointing: bool) -> float:
        """Returns what a pass over `tokens` keeps of its images until the backward pass."""
        if not self.trains:
            return 0
        layers = len(self.layer_widths)
        each_patch = layers * self.hidden if checkpointing else sum(self.layer_widths)
        each_image = size * (self.patches * each_patch + self.patches**2 / self.tiles)
        return max(tokens / self.slots, 1) * (each_image + self.pixel_bytes)

    def host_bytes(self, size: int, hidden: int) -> int:
        """Returns the bytes of the features that are kept for images that come again."""
        return 0 if self.trains else min(size * hidden * self.all_slots, MOST_KEPT_BYTES)

    def products(self, slots: float) -> float:
        """Returns the multiplications of a forward pass over images that have so many slots."""
        attention = 2 * len(self.layer_widths) * self.hidden * self.patches / self.tiles
        return slots / self.slots * self.patches * (self.parameters + attention)


def _width(layer: Any) -> int:
    linear = [m for m in layer.modules() if isinstance(m, torch.nn.Linear)]
    return sum(m.in_features + m.out_features for m in linear)
