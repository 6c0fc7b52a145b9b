"""Scoring answers with reward models."""

from collections.abc import Callable

import torch

from core.data.example import Message
from core.data.template import RowError, render
from core.data.tokens import tokenize
from core.errors import TuneryError
from core.evaluation.graders import Answer
from core.models import sources
from core.models.config import context_length, load_config, load_tokenizer, sdpa_is_exact, skeleton
from core.models.loading import load_base
from core.models.lora import load_adapter
from core.spec.graders import RewardModelGrader
from core.spec.plan import Start
from core.spec.weights import Dtype
from core.training.batches import collate, split


class RewardModels:
    """A job's reward models, by their graders' names."""

    def __init__(
        self,
        starts: dict[str, Start],
        dtype: Dtype,
        device: str,
        token_budget: int,
        warn: Callable[[str], None],
    ) -> None:
        self._models = {name: RewardModel(s, dtype, device) for name, s in starts.items()}
        self._token_budget, self._warn = token_budget, warn

    def score(self, grader: RewardModelGrader, answers: list[Answer]) -> list[float]:
        model = self._models[grader.label]
        had_cut = model.has_cut
        scores = model.score([(a.messages, a.text) for a in answers], self._token_budget)
        if model.has_cut and not had_cut:
            self._warn(
                f"The reward model '{grader.label}' reads {model.context} tokens, so it scores "
                "longer conversations by their ends."
            )
        return scores


class RewardModel:
    def __init__(self, start: Start, dtype: Dtype, device: str) -> None:
        config = load_config(start.base, start.config_overrides)
        self._tokenizer, self._dtype = load_tokenizer(start.tokenizer), getattr(torch, dtype)
        self.context, self.has_cut = context_length(config), False
        self._model = load_base(
            start.base,
            dtype=dtype,
            device=device,
            attention="sdpa" if sdpa_is_exact(skeleton(start.base, config, "score")) else "eager",
            quantization=start.adapter_quantization,
            config_overrides=start.config_overrides,
            head="score",
            pad_id=self._tokenizer.pad_token_id if start.adapter else None,
        )
        if start.adapter:
            folder = sources.with_weights(start.adapter)
            self._model = load_adapter(self._model, folder, trainable=False)
        self._model.eval()

    @torch.no_grad()
    def score(self, exchanges: list[tuple[list[Message], str]], token_budget: int) -> list[float]:
        ids = [self._fitted(self._ids(messages, reply)) for messages, reply in exchanges]
        # A decoder finds the end of a padded row by its config's pad id. With none, no padding.
        pad_id = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        batch = collate(
            [{"input_ids": [i], "trained": [[False] * len(i)]} for i in ids], pad_id or 0
        )
        scores, device = torch.zeros(len(ids)), self._model.device
        for some in split(batch, 1 if pad_id is None else token_budget):
            inputs = {name: some[name].to(device) for name in ("input_ids", "attention_mask")}
            with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
                scores[some["example"]] = self._model(**inputs).logits[:, 0].float().cpu()
        return scores.tolist()

    def _ids(self, messages: list[Message], reply: str) -> list[int]:
        """By its chat template. One that has none takes the prompt and the reply as a pair."""
        if not self._tokenizer.chat_template:
            prompt = "\n\n".join(message["content"] for message in messages)
            return self._tokenizer(prompt, reply, verbose=False)["input_ids"]
        whole: list[Message] = [*messages, {"role": "assistant", "content": reply}]
        try:
            return tokenize(self._tokenizer, [render(self._tokenizer, whole, [], prompt=False)])[0]
        except RowError as error:
            raise TuneryError(
                f"A reward model's chat template refuses a conversation: {error.__cause__}. Mend "
                "the prompts, or choose another reward model.",
                code="grader_failed",
            ) from error

    def _fitted(self, ids: list[int]) -> list[int]:
        if self.context is None or len(ids) <= self.context:
            return ids
        self.has_cut = True
        return ids[:1] + ids[1 - self.context :]  # the first token may be the one that is scored
