"""Which models the fast path can serve, as far as their skeleton tells."""

import inspect
import math
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

_ATTENTION = {"full_attention", "sliding_attention", "chunked_attention", "attention"}


def is_causal(model: Any) -> bool:
    """Only then does a prefix have the same states in every sequence that it begins."""
    config = model.config
    is_decoder = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or model.can_generate()
    is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not model.can_generate()
    return is_decoder and not is_encoder and getattr(config.get_text_config(), "is_causal", True)


def why_not_served(model: Any, max_length: int) -> str | None:
    config, decoder = model.config.get_text_config(), model.get_decoder()
    kinds = set(getattr(config, "layer_types", None) or []) - _ATTENTION
    if any(isinstance(module, torch.nn.Conv1d) for module in decoder.modules()):
        return "it has recurrent or convolutional layers"
    if kinds:
        return f"it has layers of the kind {min(kinds)}"
    if not model._can_set_attn_implementation():
        return "its attention does not go through transformers' attention interface"
    takes_positions = "position_ids" in inspect.signature(type(decoder).forward).parameters
    counts_from_pad = type(config) in MODEL_FOR_MASKED_LM_MAPPING  # as RoBERTa does
    if not takes_positions or counts_from_pad or getattr(config, "attn_temperature_tuning", False):
        return "it goes by a token's place in the row, and not by the position that it is given"
    if max_length > (context := _steady_context(config)):
        return (
            f"past {context} tokens its rotary embedding depends on the longest row of a pass, and "
            "training.max_length is more"
        )
    return None


def _steady_context(config: Any) -> float:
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
