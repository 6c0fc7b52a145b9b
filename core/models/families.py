"""The families of models that masked diffusion trains, as data."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import ValidationError
from transformers import MODEL_FOR_MASKED_LM_MAPPING, PreTrainedConfig

from core.errors import TuneryError
from core.spec.diffusion import Denoiser

DENOISER_FILE = "diffusion.json"


@dataclass(frozen=True)
class Family:
    name: str
    mask_token: str | None  # None: the tokenizer's own
    end_of_turn: str | None  # None: read from the chat template
    template: str | None  # a shipped one; None: the model's own
    shift_logits: bool | None  # None: the spec must say
    # For a special token that the tokenizer does not name, the one to use.
    fallbacks: dict[str, str] = field(default_factory=lambda: {"eos_token": "pad_token"})
    mask_id: int | None = None  # where the config gives none


_AS_BERT = {"bos_token": "cls_token", "eos_token": "sep_token"}
FAMILIES = {
    family.name: family
    for family in (
        # LLaDA's own template opens another assistant turn after every conversation.
        Family("llada", "<|mdm_mask|>", "<|eot_id|>", "llada", shift_logits=False),
        Family("llada-moe", "<|mask|>", "<|role_end|>", None, shift_logits=False),
        Family("dream", "<|mask|>", "<|im_end|>", None, shift_logits=True, mask_id=151666),
        Family("rnd1", "<|mask|>", None, None, shift_logits=True, mask_id=151669),
        Family("encoder", None, None, None, shift_logits=False, fallbacks=_AS_BERT),
        # With shifted logits, a causal model keeps what it knows: each position predicts the next
        # token.
        Family("causal", "<|mask|>", None, None, shift_logits=True, fallbacks={}),
        Family("unknown", None, None, None, shift_logits=None),
    )
}


def family_of(config: PreTrainedConfig) -> Family:
    """Returns the family of a config as published. Call it before `read_both_ways`."""
    if (named := getattr(config, "diffusion_family", None)) in FAMILIES:
        return FAMILIES[named]
    if is_encoder(config):
        return FAMILIES["encoder"]
    return FAMILIES["causal" if is_native(config) and not reads_both_ways(config) else "unknown"]


def is_native(config: PreTrainedConfig) -> bool:
    """Whether the config's class is part of transformers, and not remote code."""
    return type(config).__module__.startswith("transformers.")


def is_encoder(config: PreTrainedConfig) -> bool:
    built_for = "".join(config.architectures or [])
    if "ForMaskedLM" in built_for or "ForCausalLM" in built_for:
        return "ForMaskedLM" in built_for
    is_decoder = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return type(config) in MODEL_FOR_MASKED_LM_MAPPING and not is_decoder


def reads_both_ways(config: PreTrainedConfig) -> bool:
    """Whether a decoder's config turns its causal mask off."""
    return getattr(config.get_text_config(), "is_causal", None) is False


def read_both_ways(config: PreTrainedConfig) -> None:
    """Changes a decoder's config so that its attention is bidirectional."""
    if not is_encoder(config):
        for part in (config, config.get_text_config()):
            part.is_causal, part.use_cache = False, False


def stored_denoiser(folder: Path) -> Denoiser | None:
    """Returns the diffusion settings stored in a model's folder, or None if it has none."""
    path = folder / DENOISER_FILE
    try:
        return Denoiser.model_validate_json(path.read_bytes()) if path.is_file() else None
    except ValidationError as error:
        first = error.errors()[0]
        raise TuneryError(
            f"The model's {DENOISER_FILE} is broken ({'.'.join(map(str, first['loc']))}: "
            f"{first['msg']}). Copy the model again, whole.",
            code="model_damaged",
            param="model",
        ) from error
