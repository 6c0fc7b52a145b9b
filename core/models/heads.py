"""The two things that a model can give: next tokens, or one score for a whole sequence."""

from typing import Any

from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    PreTrainedConfig,
    PreTrainedModel,
)

from core.spec.plan import Head

MODEL_CLASSES: dict[Head, Any] = {
    "tokens": AutoModelForCausalLM,
    "score": AutoModelForSequenceClassification,
}
PEFT_TASKS: dict[Head, str] = {"tokens": "CAUSAL_LM", "score": "SEQ_CLS"}
_CLASSIFIER = "ForSequenceClassification"


def unwrapped(model: Any) -> Any:
    """The transformers model itself, under peft's wrapper if it has one."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def head_of(model: PreTrainedModel) -> Head:
    return "score" if type(model).__name__.endswith(_CLASSIFIER) else "tokens"


def has_score_head(config: PreTrainedConfig) -> bool:
    """Whether the model's own files hold a head that gives one score."""
    return _CLASSIFIER in "".join(config.architectures or []) and config.num_labels == 1


def score_modules(model: PreTrainedModel) -> list[str]:
    """All that lies between the backbone's output and the score. It trains whole, unquantised."""
    if head_of(model) != "score":
        return []
    outside = [
        name
        for name, module in model.named_children()
        if module is not model.base_model and list(module.parameters())
    ]
    has_pooler = getattr(model.base_model, "pooler", None) is not None  # BERT's is in the backbone
    return outside + [f"{model.base_model_prefix}.pooler"] * has_pooler
