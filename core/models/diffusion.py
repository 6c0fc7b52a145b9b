"""Finds what a masked diffusion model needs besides weights: its family and its mask token."""

import sys
from dataclasses import replace

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.errors import TuneryError, unsupported
from core.models import sources
from core.models.config import context_length, load_config, skeleton
from core.models.families import FAMILIES, Family, family_of, stored_denoiser
from core.models.resolving import ModelQuery
from core.protocol.tasks import Parent, PendingParent
from core.spec.diffusion import Denoiser, Diffusion
from core.spec.plan import Start

DOCUMENT_COMPLETION_LENGTH = 128  # the sampler's default where the data holds no completions
MASK_SETTING = "algorithm.mask_token"


class DiffusionModel:
    """Resolves a model's settings for masked diffusion.

    The given settings come first, then those of an earlier diffusion job, then the family's.
    """

    def __init__(
        self,
        query: ModelQuery,
        start: Start,
        embedding_rows: int,
        tokenizer: PreTrainedTokenizerBase,
        settings: Diffusion | None = None,
        new_tokens: list[str] | None = None,
    ) -> None:
        config = load_config(start.base, start.config_overrides)
        self.settings = settings or Diffusion(name="diffusion")
        self.earlier = _earlier(start, query.parent)
        self._context, self._tokenizer, self._rows = (
            context_length(config),
            tokenizer,
            embedding_rows,
        )
        family = family_of(config)
        self.is_new = family.name == "causal" and not self.earlier
        if self.is_new:
            _check_can_read_both_ways(skeleton(start.base, config, "masks"))
        if earlier := self.earlier:  # Its tokenizer has the template and the tokens already.
            family = Family(earlier.family, None, None, None, earlier.shift_logits)
            family = replace(family, mask_id=earlier.mask_id)
        elif not self.is_new and (stated := getattr(config, "mask_token_id", None)) is not None:
            family = replace(family, mask_id=stated)
        if self.settings.shift_logits is not None:
            family = replace(family, shift_logits=self.settings.shift_logits)
        if family.shift_logits is None:
            known = ", ".join(name for name in FAMILIES if name != "unknown")
            raise unsupported(
                "algorithm.shift_logits",
                f"'{query.name}' is of no family that Tunery knows ({known}). Say "
                "whether it predicts a token at the position before it (true), as a causal model "
                "does, or at its own (false).",
            )
        self.family = replace(
            family,
            mask_token=self._mask_token(family, new_tokens or []),
            end_of_turn=self.settings.end_of_turn or family.end_of_turn,
        )

    def denoiser(self, stop_ids: list[int], completion_length: int | None = None) -> Denoiser:
        """Returns how to run the model. Call it once the tokenizer has its mask token."""
        length = completion_length or self.settings.reply_length or DOCUMENT_COMPLETION_LENGTH
        sampler = self.settings.sampler
        return Denoiser(
            family=self.family.name,
            mask_id=self._tokenizer.mask_token_id,
            shift_logits=bool(self.family.shift_logits),
            stop_ids=stop_ids,
            context=self._context,
            reply_length=length,
            sampler=sampler.model_copy(update={"reply_length": sampler.reply_length or length}),
        )

    def _mask_token(self, family: Family, additional: list[str]) -> str | None:
        tokenizer, asked = self._tokenizer, self.settings.mask_token
        if asked in additional:
            return str(asked)
        if self.is_new and asked in (None, family.mask_token):
            return (asked is None and tokenizer.mask_token) or family.mask_token
        if asked is None and family.mask_token and family.mask_id == len(tokenizer) < self._rows:
            tokenizer.add_tokens([family.mask_token], special_tokens=True)  # Only its id was known.
        choices = (asked, family.mask_id, family.mask_token, tokenizer.mask_token)
        mask = next((choice for choice in choices if choice is not None), None)
        if mask is None:
            raise _missing("names no mask token")
        mask_id = mask if isinstance(mask, int) else tokenizer.get_vocab().get(mask)
        if mask_id is None:
            raise _missing(f"has no {mask}")
        if not 0 <= mask_id < self._rows:
            raise _missing(
                f"has its mask token at id {mask_id}, outside the embedding's {self._rows} rows"
            )
        if (token := tokenizer.convert_ids_to_tokens(mask_id)) is None:
            raise _missing(f"has no token with the id {mask_id}")
        return str(token)


def _earlier(start: Start, parent: Parent | PendingParent | None) -> Denoiser | None:
    if isinstance(parent, PendingParent):
        return parent.plan.diffusion
    folders = (sources.small_files(source) for source in (start.adapter, start.base) if source)
    return next(filter(None, map(stored_denoiser, folders)), None)


def _check_can_read_both_ways(model: PreTrainedModel) -> None:
    """Raises if the model cannot attend in both directions.

    Only layers that use transformers' shared mask functions obey `is_causal`.
    """
    decoder = model.get_decoder()
    parts = list((decoder if isinstance(decoder, PreTrainedModel) else model).modules())
    kinds = set(getattr(model.config.get_text_config(), "layer_types", None) or [])
    files = {sys.modules[type(part).__module__] for part in parts}
    builders = ("create_causal_mask", "create_sliding_window_causal_mask")
    has_shared_mask = any(hasattr(file, name) for file in files for name in builders)
    has_own_mask = any(held.dtype == torch.bool and held.dim() == 4 for held in model.buffers())
    convolves = any(isinstance(part, torch.nn.Conv1d) for part in parts)
    has_other_layers = convolves or kinds - {"full_attention", "sliding_attention"}
    if has_own_mask or has_other_layers or not has_shared_mask:
        raise TuneryError(
            f"{type(model).__name__} has layers that can only read from left to right. Choose a "
            "model such as a Llama, Qwen, Gemma or ModernBERT.",
            code="unsupported_model",
            param="model",
        )


def _missing(problem: str) -> TuneryError:
    return TuneryError(
        f"The model {problem}. Give the token that it was trained with as {MASK_SETTING}. To "
        "add a new one and train it, also list that in special_tokens.additional.",
        code="missing_token",
        param=MASK_SETTING,
    )
