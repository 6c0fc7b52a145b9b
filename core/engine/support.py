"""Which models the fast path can serve, as far as their skeleton tells."""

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


def why_not_served(model: Any) -> str | None:
    config, decoder = model.config.get_text_config(), model.get_decoder()
    kinds = set(getattr(config, "layer_types", None) or []) - _ATTENTION
    if any(isinstance(module, torch.nn.Conv1d) for module in decoder.modules()):
        return "it has recurrent or convolutional layers"
    if kinds:
        return f"it has layers of the kind {min(kinds)}"
    if not model._can_set_attn_implementation():
        return "its attention does not go through transformers' attention interface"
    if getattr(config, "attn_temperature_tuning", False):
        return "its attention reads a token's place in the row, and not its position"
    return None


def stock_path_notice(reason: str) -> str:
    return (
        f"The fast path cannot serve this model: {reason}. The job runs the stock path, which "
        "gives the same result in more time."
    )
