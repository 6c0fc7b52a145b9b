"""Replacing parts of a model for a while, and putting them back."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PreTrainedConfig

# an object's `vars`, an attribute's name, and its new value
Patch = tuple[dict[str, Any], str, Any]


@contextmanager
def applied(patches: list[Patch]) -> Iterator[None]:
    """Applies the patches inside the block, and restores the old values after it."""
    before = [holder.get(name) for holder, name, _ in patches]
    for holder, name, value in patches:
        holder[name] = value
    try:
        yield
    finally:
        for (holder, name, _), value in zip(patches, before, strict=True):
            holder[name] = value
            if value is None:
                del holder[name]


def attention_patches(model: Any, implementation: str) -> list[Patch]:
    """Returns the patches that make each of a model's configs name an attention implementation.

    A vision tower keeps its own, since its tokens are not the language model's.
    """
    held = (vars(module).get("config") for module in model.modules())
    configs = {id(config): config for config in held if isinstance(config, PreTrainedConfig)}
    of_towers = {type(getattr(config, "vision_config", None)) for config in configs.values()}
    patched = (config for config in configs.values() if type(config) not in of_towers)
    return [(vars(config), "_attn_implementation_internal", implementation) for config in patched]
