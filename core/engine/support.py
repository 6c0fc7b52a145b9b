"""Decides from a model's skeleton whether the fast path can serve it."""

import inspect
import math
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from core.engine.recurrent.stand_ins import has_stand_ins

# The kinds of layer that a config may list. Nemotron lists its feed-forward layers too.
_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_FEED_FORWARD = {"mlp", "moe"}
_RECURRENT = {"linear_attention", "conv", "hybrid"}


def is_causal(model: Any) -> bool:
    """Returns whether tokens see only earlier ones, so that sequences can share a prefix."""
    config = model.config
    is_decoder = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or model.can_generate()
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not model.can_generate()
    return is_decoder and not is_encoder and getattr(config.get_text_config(), "is_causal", True)


def why_not_served(model: Any, max_length: int) -> str | None:
    """Returns the reason that the fast path cannot serve the model, or None if it can."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    recurrent = recurrent_layers(model)
    if unknown := [type(layer).__name__ for layer in recurrent if not has_stand_ins(layer)]:
        return f"it has recurrent or convolutional layers of an unknown kind ({unknown[0]})"
    known = _ATTENTION | _FEED_FORWARD | (_RECURRENT if recurrent else set())
    if kinds := set(getattr(config, "layer_types", None) or []) - known:
        return f"it has layers of the kind {min(kinds)}"
    if not model._can_set_attn_implementation():
        return "its attention does not go through transformers' attention interface"
    takes_positions = "position_ids" in inspect.signature(type(decoder).forward).parameters
    counts_from_pad = type(config) in MODEL_FOR_MASKED_LM_MAPPING  # as RoBERTa does
    if not takes_positions or counts_from_pad or getattr(config, "attn_temperature_tuning", False):
        return "it goes by a token's place in the row, and not by the position that it is given"
    if max_length > (context := steady_context(config)):
        return (
            f"past {context} tokens its rotary embedding depends on the longest row of a pass, and "
            "training.max_length is more"
        )
    return None


def recurrent_layers(model: Any) -> list[torch.nn.Module]:
    """Returns the decoder's modules that hold a convolution, as each recurrent layer does."""
    found, waiting = [], [model.get_decoder()]
    while waiting:
        children = list((module := waiting.pop()).children())
        if any(map(_is_convolution, children)):
            found.append(module)
        waiting += [child for child in children if not _is_convolution(child)]
    return found


def _is_convolution(module: torch.nn.Module) -> bool:
    """Whether a module is a Conv1d, even inside the wrapper that peft puts around it."""
    inner = getattr(module, "base_layer", getattr(module, "original_module", module))
    return isinstance(inner, torch.nn.Conv1d)


def steady_context(config: Any) -> float:
    """Returns the length up to which the rotary embedding does not depend on a pass's length."""
    given = getattr(config, "rope_parameters", None) or {}
    ropes = [rope for rope in (given, *given.values()) if isinstance(rope, dict)]
    limits = [math.inf]
    for rope in ropes:
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif "dynamic" in rope.get("rope_type", ""):
            limits.append(config.max_position_embeddings)
    return min(limits)


def stock_path_notice(reason: str) -> str:
    return (
        f"The fast path cannot serve this model: {reason}. The job runs the stock path, which "
        "takes more time."
    )
