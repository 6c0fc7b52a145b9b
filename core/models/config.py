"""Loads a model without its weights: config, tokenizer, stop tokens and its modules' shapes."""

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
from core.fixes import propose
from core.models.families import is_encoder, reads_both_ways
from core.models.heads import fit_head, is_multimodal, model_class, sequence_head
from core.models.layouts import CheckpointLayout, published_in
from core.models.sources import small_files
from core.spec.objective import scores_sequences
from core.spec.plan import Head, ModelSource

# A spec may not override these: they choose code to run, or other fields of the spec set them.
_FIXED = {"architectures", "auto_map", "dtype", "model_type", "quantization_config", "vocab_size"}
_FIXED |= {"diffusion_family", "is_causal", "mask_token_id"}
IS_DIFFUSION = (
    "is a diffusion model: it reads in both directions, so a causal algorithm "
    "would show it the tokens that it is asked for. Set " + propose("algorithm", "diffusion")
)
IS_CLASSIFIER = (
    'is a classifier, which writes no text. To label rows with it, use "algorithm": "predict"'
)
_ITS_OWN_CODE = "The operator can allow that by adding it to TUNERY_REMOTE_CODE on the workers."


def load_config(source: ModelSource, overrides: dict[str, Any]) -> PreTrainedConfig:
    config = _published_config(source)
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


def _published_config(source: ModelSource) -> PreTrainedConfig:
    folder = small_files(source)
    published = published_in(folder)
    if published and published.obstacle and not source.remote_code:
        raise TuneryError(
            f"'{source.name}' needs its own code to run: {published.obstacle}. {_ITS_OWN_CODE}",
            code="remote_code_not_allowed",
            param="model",
        )
    try:
        if published and not published.obstacle:
            return published.native_config()
        config = AutoConfig.from_pretrained(folder, trust_remote_code=source.remote_code)
        config.get_text_config()  # raises if there are several text configs, as in MusicGen
    except Exception as error:
        cause = ValueError(f"it lacks {error}") if isinstance(error, KeyError) else error
        raise _unloadable(source, "config", cause) from error
    if published:
        config.diffusion_family, config.is_causal = published.layout.family, False
    return config


def mapped_layout(source: ModelSource) -> CheckpointLayout | None:
    """Returns the source's checkpoint layout, if it has one that a transformers class can run."""
    published = published_in(small_files(source))
    return published.layout if published and not published.obstacle else None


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
    """Whether SDPA computes this model's attention exactly.

    SDPA has no soft-capping, and transformers silently drops the cap.
    """
    capped = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    parts = (model, model.get_decoder())  # a wrapper and its language model may differ
    return all(getattr(part, "_supports_sdpa", True) for part in parts) and not capped


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    layout = mapped_layout(source)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            small_files(source),
            trust_remote_code=source.remote_code and not layout,
            **{"tokenizer_type": layout.tokenizer_type} if layout else {},
        )
    except Exception as error:
        raise _unloadable(source, "tokenizer", error) from error
    if layout:  # or every export would ask for code that it does not hold
        tokenizer.init_kwargs.pop("auto_map", None)
    # Without its files, transformers builds a tokenizer of special tokens alone.
    if not set(tokenizer("The cat", add_special_tokens=False)["input_ids"]) - set(
        tokenizer.all_special_ids
    ):
        raise _unloadable(source, "tokenizer", ValueError("it has no vocabulary"))
    return tokenizer


def own_stop_ids(sources: list[ModelSource], config: PreTrainedConfig) -> list[int]:
    """Returns the model's own stop token ids, from the first source that has any.

    If no source's generation config names them, they come from `config`.
    """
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
    """Builds the model on the meta device, with every module and shape but no memory."""
    if problem := _unfit_for(head, source, config):
        built_for = "".join(config.architectures or []) or config.model_type
        raise TuneryError(
            f"'{source.name}' ({built_for}) " + problem, code="unsupported_model", param="model"
        )
    config = copy.deepcopy(config)
    fit_head(config, head, pad_id=None)
    try:
        with torch.device("meta"):
            model = model_class(head, config).from_config(
                config, attn_implementation="eager", trust_remote_code=source.remote_code
            )
    except Exception as error:
        raise _unloadable(source, "architecture", error) from error
    if head == "tokens" and is_multimodal(config) and not model.can_generate():
        raise not_for_text(source, model, "it does not generate any")
    return model


def not_for_text(source: ModelSource, model: PreTrainedModel, why: str) -> TuneryError:
    return TuneryError(
        f"'{source.name}' ({type(model).__name__}) cannot be trained on text alone: {why}. "
        "Choose a language model, or a multimodal one that also chats without images.",
        code="unsupported_model",
        param="model",
    )


def _unfit_for(head: Head, source: ModelSource, config: PreTrainedConfig) -> str | None:
    if head != "masks" and reads_both_ways(config) and not sequence_head(config):
        return IS_DIFFUSION + "."
    if scores_sequences(head):
        can_score = source.remote_code or type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if can_score and not config.is_encoder_decoder:
            return None
        kind = "scalar" if head == "score" else "classification"
        return f"cannot take a {kind} head. Choose a model such as a Llama, Qwen or ModernBERT."
    if sequence_head(config) == "labels":
        return IS_CLASSIFIER + "."
    if sequence_head(config):
        return 'is a reward model, which writes no text. Name it in a "reward_model" grader.'
    decoder = "Choose a decoder, such as a Llama, Qwen or Gemma"
    if is_encoder(config):
        built_for = "".join(config.architectures or ["ForMaskedLM"])
        if head == "tokens":
            return (
                f"is not a causal language model. {decoder}, or set "
                + propose("algorithm", "classify")
                + " to label texts, or "
                + propose("algorithm", "diffusion")
                + "."
            )
        if "ForMaskedLM" not in built_for and built_for != "BertForPreTraining":
            return (
                "has no masked-LM head, so it cannot predict tokens. Choose the model that it was "
                "made from, such as answerdotai/ModernBERT-base."
            )
    elif config.is_encoder_decoder or not (
        source.remote_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or is_multimodal(config)
    ):
        return f"is not a causal language model. {decoder}."
    return None


def check_same_weights(published: PreTrainedModel, overridden: PreTrainedModel) -> None:
    """Raises if config overrides have added, removed or resized any of the model's weights."""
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
            f"'{source.name}' needs its own code to run. {_ITS_OWN_CODE}",
            code="remote_code_not_allowed",
            param="model",
        )
    return TuneryError(
        f"The {part} of '{source.name}' does not load: {str(error).strip()[:500]}",
        code="unsupported_model",
        param="model",
    )
