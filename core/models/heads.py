"""A model's output head: it predicts next tokens or masked ones, or it scores a whole sequence."""

from typing import Any

from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from core.models.families import is_encoder, is_native, read_both_ways, reads_both_ways
from core.spec.objective import Head, scores_sequences

PEFT_TASKS: dict[Head, str | None] = {
    "tokens": "CAUSAL_LM",
    "score": "SEQ_CLS",
    "labels": "SEQ_CLS",
    "masks": None,
}
_CLASSIFIER = "ForSequenceClassification"


def model_class(head: Head, config: PreTrainedConfig) -> Any:
    """Returns the transformers auto class that loads this model with this head."""
    if scores_sequences(head):
        return AutoModelForSequenceClassification
    if head == "masks" and is_encoder(config):
        return AutoModelForMaskedLM
    if head == "masks" and not is_native(config):  # remote code may use any of these
        for loader in (AutoModelForMaskedLM, AutoModelForCausalLM, AutoModel):
            if loader.__name__ in getattr(config, "auto_map", {}):
                return loader
    return AutoModelForImageTextToText if is_multimodal(config) else AutoModelForCausalLM


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Whether the checkpoint names a class that wraps a language model together with towers.

    For many of these, AutoModelForCausalLM would load the language model alone, under other names.
    """
    if type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return False
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return True
    wrapper = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)].__name__
    text_only = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__
    return wrapper == text_only or text_only not in (config.architectures or [])


def unwrapped(model: Any) -> Any:
    """Returns the transformers model itself, without peft's wrapper if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def head_of(model: PreTrainedModel) -> Head:
    if type(model).__name__.endswith(_CLASSIFIER):
        return "score" if model.config.num_labels == 1 else "labels"
    return "masks" if fills_masks(model.config) else "tokens"


def fills_masks(config: PreTrainedConfig) -> bool:
    """Whether the model attends in both directions, as an encoder or a diffusion model does."""
    return is_encoder(config) or reads_both_ways(config)


def sequence_head(config: PreTrainedConfig) -> Head | None:
    """Returns the head in the model's own files, if that is a reward model's or a classifier's."""
    if _CLASSIFIER not in "".join(config.architectures or []):
        return None
    return "score" if config.num_labels == 1 else "labels"


def new_modules(published: PreTrainedConfig, model: PreTrainedModel) -> list[str]:
    """Returns the modules of the model's head that its published files need not hold."""
    is_stored = sequence_head(published) and published.num_labels == model.config.num_labels
    return [] if is_stored else score_modules(model)


def fit_head(config: PreTrainedConfig, head: Head, pad_id: int | None) -> None:
    """Changes the config as the head needs. A classifier's labels are among its overrides."""
    if head == "masks":
        read_both_ways(config)
    if head == "score":
        config.num_labels = 1
        if config.problem_type != "regression":  # a classifier's, which needs several outputs
            config.problem_type = None
    if scores_sequences(head) and pad_id is not None:
        config.get_text_config().pad_token_id = pad_id


def unquantized_modules(model: PreTrainedModel) -> list[str]:
    """Returns the output heads to leave unquantised that transformers does not know by name."""
    head = model.get_output_embeddings() if is_encoder(model.config) else None
    return score_modules(model) or [name for name, part in model.named_modules() if part is head]


def score_modules(model: PreTrainedModel) -> list[str]:
    """Returns the modules between a reward model's or a classifier's backbone and its scores.

    They are trained in full and never quantised.
    """
    if not scores_sequences(head_of(model)):
        return []
    outside = [
        name
        for name, module in model.named_children()
        if module is not model.base_model and list(module.parameters())
    ]
    has_pooler = getattr(model.base_model, "pooler", None) is not None  # BERT's is in the backbone
    return outside + [f"{model.base_model_prefix}.pooler"] * has_pooler
