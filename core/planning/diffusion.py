"""Masked diffusion in the plan: the model's family, its mask token, and the sampler's defaults."""

import sys
from collections.abc import Callable
from dataclasses import replace

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from core.errors import TuneryError, unsupported
from core.models import sources
from core.models.config import context_length, load_config, skeleton
from core.models.families import FAMILIES, Family, family_of, stored_denoiser
from core.protocol.tasks import Parent, PendingParent
from core.spec.algorithms import Evaluate
from core.spec.diffusion import Denoiser, Diffusion, Sampler
from core.spec.job import JobSpec
from core.spec.plan import Start
from core.spec.vocabulary import Vocabulary

DOCUMENT_REPLY_LENGTH = 128  # for the sampler, where the data holds no replies
_MASK = "algorithm.mask_token"


class DiffusionPlanner:
    """The spec's word comes first, then that of an earlier diffusion job, then the family's."""

    def __init__(
        self,
        spec: JobSpec,
        start: Start,
        embedding_rows: int,
        tokenizer: PreTrainedTokenizerBase,
        parent: Parent | PendingParent | None = None,
    ) -> None:
        config = load_config(start.base, start.config_overrides)
        asked = spec.objective
        self._asked = asked if isinstance(asked, Diffusion) else Diffusion(name="diffusion")
        self._context = context_length(config)
        self._tokenizer, self.earlier = tokenizer, _earlier(start, parent)
        self._rows = embedding_rows
        family = family_of(config)
        self._is_new = family.name == "causal" and not self.earlier
        if self._is_new:
            _check_can_read_both_ways(skeleton(start.base, config, "masks"))
        if earlier := self.earlier:  # its tokenizer has the template and the tokens already
            family = Family(earlier.family, None, None, None, earlier.shift_logits)
            family = replace(family, mask_id=earlier.mask_id)
        elif not self._is_new and (stated := getattr(config, "mask_token_id", None)) is not None:
            family = replace(family, mask_id=stated)
        if earlier and not spec.trains:  # it is measured as it was trained
            own = {"reply_length": earlier.reply_length, "sampler": earlier.sampler}
            left = {n: v for n, v in own.items() if getattr(self._asked, n) in (None, Sampler())}
            self._asked = self._asked.model_copy(update=left)
        if self._asked.shift_logits is not None:
            family = replace(family, shift_logits=self._asked.shift_logits)
        if family.shift_logits is None:
            raise unsupported(
                "algorithm.shift_logits",
                f"'{spec.model}' is of no family that Tunery knows ({', '.join(_known())}). Say "
                "whether it predicts a token at the position before it (true), as a causal model "
                "does, or at its own (false).",
            )
        self.family = replace(
            family,
            mask_token=self._mask_token(family, spec.special_tokens.additional),
            end_of_turn=self._asked.end_of_turn or family.end_of_turn,
        )

    def _mask_token(self, family: Family, additional: list[str]) -> str | None:
        tokenizer, asked = self._tokenizer, self._asked.mask_token
        if asked in additional:
            return str(asked)
        if self._is_new and asked in (None, family.mask_token):
            return (asked is None and tokenizer.mask_token) or family.mask_token
        if asked is None and family.mask_token and family.mask_id == len(tokenizer) < self._rows:
            tokenizer.add_tokens([family.mask_token], special_tokens=True)  # it lacked the name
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

    @property
    def reply_length(self) -> int | None:
        return self._asked.reply_length

    def check(self, vocabulary: Vocabulary) -> None:
        tokenizer = self._tokenizer
        if tokenizer.mask_token_id in (*vocabulary.stop_ids, tokenizer.bos_token_id):
            raise unsupported(
                _MASK, f"{tokenizer.mask_token} starts or ends a text. Name another mask token."
            )
        if self._asked.end_of_turn not in (None, vocabulary.terminator):
            raise unsupported(
                "algorithm.end_of_turn",
                f"The chat template ends a reply with {vocabulary.terminator}. Leave this out, or "
                f"give a chat_template that writes {self._asked.end_of_turn} after each reply.",
            )

    def finish(
        self,
        spec: JobSpec,
        vocabulary: Vocabulary,
        reply_length: int | None,
        note: Callable[[str], None],
    ) -> Denoiser:
        """Also resolves the spec's `algorithm`, and has a new mask token's row trained."""
        tokenizer, asked = self._tokenizer, self._asked
        mask_id = tokenizer.mask_token_id
        if self._is_new:
            vocabulary.trained_token_ids = sorted({*vocabulary.trained_token_ids, mask_id})
            note(
                "This is a causal model, turned bidirectional. It has never filled a mask, so it "
                "needs far more training than SFT would."
            )
        reply_length = reply_length or asked.reply_length or DOCUMENT_REPLY_LENGTH
        sampler = asked.sampler.model_copy(
            update={"reply_length": asked.sampler.reply_length or reply_length}
        )
        asked = asked.model_copy(update={"reply_length": reply_length, "sampler": sampler})
        if isinstance(spec.algorithm, Evaluate):  # without the tokens: a baseline has its own
            spec.algorithm = spec.algorithm.model_copy(update={"objective": asked})
        elif spec.trains:
            tokens = {"mask_token": tokenizer.mask_token, "end_of_turn": vocabulary.terminator}
            shift = {"shift_logits": self.family.shift_logits}
            spec.algorithm = asked.model_copy(update=tokens | shift)
        return Denoiser(
            family=self.family.name,
            mask_id=mask_id,
            shift_logits=bool(self.family.shift_logits),
            stop_ids=vocabulary.stop_ids,
            context=self._context,
            reply_length=reply_length,
            sampler=sampler,
        )


def _earlier(start: Start, parent: Parent | PendingParent | None) -> Denoiser | None:
    if isinstance(parent, PendingParent):
        return parent.plan.diffusion
    folders = (sources.small_files(source) for source in (start.adapter, start.base) if source)
    return next(filter(None, map(stored_denoiser, folders)), None)


def _known() -> list[str]:
    return [name for name in FAMILIES if name != "unknown"]


def _check_can_read_both_ways(model: PreTrainedModel) -> None:
    """Only transformers' shared masks for full and sliding attention heed `is_causal`."""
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
        f"The model {problem}. Give the token that it was trained with as {_MASK}. To add a new "
        "one and train it, also list that in special_tokens.additional.",
        code="missing_token",
        param=_MASK,
    )
