"""Plans masked diffusion: checks the mask token, and fills in the algorithm's defaults."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from core.errors import unsupported
from core.models.diffusion import MASK_SETTING, DiffusionModel
from core.models.resolving import ModelQuery
from core.protocol.tasks import Parent, PendingParent
from core.spec.diffusion import Denoiser, Sampler
from core.spec.job import JobSpec
from core.spec.plan import Start
from core.spec.vocabulary import Vocabulary


class DiffusionPlanner:
    """The steps of a plan that only a masked diffusion model needs."""

    def __init__(
        self,
        spec: JobSpec,
        start: Start,
        embedding_rows: int,
        tokenizer: PreTrainedTokenizerBase,
        parent: Parent | PendingParent | None = None,
    ) -> None:
        settings = spec.objective.masking if spec.objective else None
        query, new_tokens = ModelQuery(spec.model, parent), spec.special_tokens.additional
        model = DiffusionModel(query, start, embedding_rows, tokenizer, settings, new_tokens)
        if model.earlier and not spec.trains:  # A model is measured as it was trained.
            own = {"reply_length": model.earlier.reply_length, "sampler": model.earlier.sampler}
            unset = {
                n: v for n, v in own.items() if getattr(model.settings, n) in (None, Sampler())
            }
            model.settings = model.settings.model_copy(update=unset)
        self._model, self._tokenizer, self.family = model, tokenizer, model.family

    @property
    def reply_length(self) -> int | None:
        return self._model.settings.reply_length

    def check(self, vocabulary: Vocabulary) -> None:
        """Refuses a mask token or an end-of-turn token that contradicts the chat template."""
        tokenizer, end_of_turn = self._tokenizer, self._model.settings.end_of_turn
        if tokenizer.mask_token_id in (*vocabulary.stop_ids, tokenizer.bos_token_id):
            raise unsupported(
                MASK_SETTING,
                f"{tokenizer.mask_token} starts or ends a text. Name another mask token.",
            )
        if end_of_turn not in (None, vocabulary.terminator):
            raise unsupported(
                "algorithm.end_of_turn",
                f"The chat template ends a reply with {vocabulary.terminator}. Leave this out, or "
                f"give a chat_template that writes {end_of_turn} after each reply.",
            )

    def finish(
        self,
        spec: JobSpec,
        vocabulary: Vocabulary,
        reply_length: int | None,
        note: Callable[[str], None],
    ) -> Denoiser:
        """Returns how to run the model, resolves `spec.algorithm`, and trains a new mask's row."""
        denoiser = self._model.denoiser(vocabulary.stop_ids, reply_length)
        if self._model.is_new:
            vocabulary.trained_token_ids = sorted({*vocabulary.trained_token_ids, denoiser.mask_id})
            note(
                "This is a causal model, turned bidirectional. It has never filled a mask, so it "
                "needs far more training than SFT would."
            )
        settings = self._model.settings.model_copy(
            update={"reply_length": denoiser.reply_length, "sampler": denoiser.sampler}
        )
        if spec.evaluates:  # No tokens are named: a baseline has its own.
            spec.algorithm = spec.algorithm.model_copy(update={"objective": settings})
        elif spec.trains:
            found = {
                "mask_token": self._tokenizer.mask_token,
                "end_of_turn": vocabulary.terminator,
                "shift_logits": self.family.shift_logits,
            }
            spec.algorithm = settings.model_copy(update=found)
        return denoiser
