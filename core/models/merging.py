"""Merging an adapter into its base, and saving a model that is ready for inference."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from core.models.heads import head_of
from core.models.loading import is_tied
from core.models.lora import load_adapter
from core.models.quantization import dequantize_to_cpu
from core.spec.weights import Dtype

_MODES = ("do_sample", "num_beams", "return_dict_in_generate")


def merge(base: PreTrainedModel, adapter: Path, dtype: Dtype) -> PreTrainedModel:
    """A quantised base is dequantised first: the adapter was fitted to those rounded values.

    Merging into the 4-bit weights loses the whole update, and into the original much of it.
    """
    if getattr(base, "is_quantized", False):
        dequantize_to_cpu(base, getattr(torch, dtype))
    elif getattr(torch, dtype).itemsize > base.dtype.itemsize:
        base.to("cpu")  # the card was chosen for the smaller weights
    cast_parameters(base, dtype)
    was_tied = is_tied(base)
    model = load_adapter(base, adapter, trainable=False)
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if head is not None and any(isinstance(end, BaseTunerLayer) for end in (embedding, head)):
        # An update to one of two tied matrices must not reach the other.
        head = head.get_base_layer() if isinstance(head, BaseTunerLayer) else head
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    merged = model.merge_and_unload()
    cast_parameters(merged, dtype)
    _tie_if_equal(merged, was_tied)
    return merged


def cast_parameters(model: PreTrainedModel, dtype: Dtype) -> None:
    for parameter in model.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype))


def _tie_if_equal(model: PreTrainedModel, was_tied: bool) -> None:
    """A reload ties by the config, so the config must say what is so."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    tied = was_tied and torch.equal(embedding.weight, head.weight)
    if tied:
        head.weight = embedding.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = tied


def set_for_inference(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stop_ids: list[int]
) -> None:
    """Make the model's configs name the trained stop tokens, and be ones that save and load."""
    if head_of(model) != "tokens":
        return
    kept = _valid_part(model.generation_config.to_diff_dict())
    tokens = {"eos_token_id": stop_ids, "pad_token_id": tokenizer.pad_token_id}
    if tokenizer.bos_token_id is not None:
        tokens["bos_token_id"] = tokenizer.bos_token_id
    model.generation_config = GenerationConfig(**{**kept, **tokens, "use_cache": True})
    text_config = model.config.get_text_config()
    text_config.eos_token_id = stop_ids[0]
    model.config.use_cache = text_config.use_cache = True


def _valid_part(settings: dict[str, Any]) -> dict[str, Any]:
    """Many models set flags that do nothing in their mode, which transformers will not save."""
    kept: dict[str, Any] = {}
    for name in sorted(settings, key=lambda name: name not in _MODES):
        with suppress(ValueError):
            GenerationConfig(**kept, **{name: settings[name]}).validate(strict=True)
            kept[name] = settings[name]
    kept.pop("_from_model_config", None)
    return kept
