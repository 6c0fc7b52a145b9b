"""A model without its weights: config, tokenizer, stop tokens and the shape of its modules."""

import copy
import json
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from core.errors import TuneryError, did_you_mean
from core.models.heads import MODEL_CLASSES, has_score_head
from core.models.sources import small_files
from core.spec.plan import Head, ModelSource

# These choose code to run, or are set by other fields of the spec.
_FIXED = {"architectures", "auto_map", "dtype", "model_type", "quantization_config", "vocab_size"}


def load_config(source: ModelSource, overrides: dict[str, Any]) -> PreTrainedConfig:
    folder = small_files(source)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=source.remote_code)
    except Exception as error:
        raise _unloadable(source, "config", error) from error
    if not overrides:
        return config
    fields = config.to_dict()
    _override(fields, overrides, "config_overrides")
    try:
        return type(config).from_dict(fields)
    except Exception as error:
        raise TuneryError(
            f"The model's config refuses these values: {error}",
            code="invalid_value",
            param="config_overrides",
        ) from error


def _override(fields: dict[str, Any], overrides: dict[str, Any], param: str) -> None:
    known = [name for name in fields if name not in _FIXED and not name.startswith("_")]
    for name, value in overrides.items():
        if name not in known:
            raise TuneryError(
                f"The model's config has no field '{name}' that a spec may set."
                + (did_you_mean(name, known) or f" It has: {', '.join(sorted(known))}."),
                code="invalid_value",
                param=f"{param}.{name}",
            )
        if isinstance(fields[name], dict) and "model_type" in fields[name]:
            _override(fields[name], dict(value or {}), f"{param}.{name}")
        else:
            fields[name] = value


def context_length(config: PreTrainedConfig) -> int | None:
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or 0
    if "roberta" in config.model_type:  # it counts positions from after its padding id
        positions -= config.pad_token_id + 1
    return positions if positions > 0 else None


def sdpa_is_exact(model: PreTrainedModel) -> bool:
    """SDPA has no soft-capping, and transformers drops the cap without a word."""
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    return model._supports_sdpa and not capped


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            small_files(source), trust_remote_code=source.remote_code
        )
    except Exception as error:
        raise _unloadable(source, "tokenizer", error) from error
    # Without its files, transformers builds a tokenizer of special tokens alone.
    if not set(tokenizer("The cat", add_special_tokens=False)["input_ids"]) - set(
        tokenizer.all_special_ids
    ):
        raise _unloadable(source, "tokenizer", ValueError("it has no vocabulary"))
    return tokenizer


def own_stop_ids(sources: list[ModelSource], config: PreTrainedConfig) -> list[int]:
    """The ids on which the model stops as it stands: by the first source that says."""
    stops = getattr(config.get_text_config(), "eos_token_id", None)
    for source in reversed(sources):
        path = small_files(source) / "generation_config.json"
        try:
            said = json.loads(path.read_bytes()).get("eos_token_id") if path.is_file() else None
        except (ValueError, AttributeError) as error:
            raise _unloadable(source, "generation config", error) from error
        stops = stops if said is None else said
    return [stops] if isinstance(stops, int) else list(stops or [])


def skeleton(source: ModelSource, config: PreTrainedConfig, head: Head) -> PreTrainedModel:
    """The model on the meta device: every module and shape, and no memory."""
    if problem := _unfit_for(head, source, config):
        built_for = "".join(config.architectures or []) or config.model_type
        raise TuneryError(
            f"'{source.name}' ({built_for}) {problem}", code="unsupported_model", param="model"
        )
    config = copy.deepcopy(config)
    if head == "score":
        config.num_labels = 1
    try:
        with torch.device("meta"):
            return MODEL_CLASSES[head].from_config(
                config, attn_implementation="eager", trust_remote_code=source.remote_code
            )
    except Exception as error:
        raise _unloadable(source, "architecture", error) from error


def _unfit_for(head: Head, source: ModelSource, config: PreTrainedConfig) -> str | None:
    if head == "score":
        can_score = source.remote_code or type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if can_score and not config.is_encoder_decoder:
            return None
        return "cannot take a scalar head. Choose a model such as a Llama, Qwen or ModernBERT."
    if has_score_head(config):
        return 'is a reward model, which writes no text. Name it in a "reward_model" grader.'
    is_encoder = "ForMaskedLM" in "".join(config.architectures or []) or config.is_encoder_decoder
    if is_encoder or not (source.remote_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING):
        return "is not a causal language model. Choose a decoder, such as a Llama, Qwen or Gemma."
    return None


def check_same_weights(published: PreTrainedModel, overridden: PreTrainedModel) -> None:
    shapes = [
        {name: tuple(weight.shape) for name, weight in model.named_parameters()}
        for model in (published, overridden)
    ]
    if differing := sorted(name for name, _ in shapes[0].items() ^ shapes[1].items()):
        raise TuneryError(
            f"These overrides add, remove or resize weights, such as {differing[0]}, so the "
            "model's files would not fit. Override only fields that leave its weights as they are.",
            code="invalid_value",
            param="config_overrides",
        )


def _unloadable(source: ModelSource, part: str, error: Exception) -> TuneryError:
    if "trust_remote_code" in str(error):
        return TuneryError(
            f"'{source.name}' needs its own code to run. The operator can allow that by adding it "
            "to TUNERY_REMOTE_CODE on the workers.",
            code="remote_code_not_allowed",
            param="model",
        )
    return TuneryError(
        f"The {part} of '{source.name}' does not load: {str(error).strip()[:500]}",
        code="unsupported_model",
        param="model",
    )
