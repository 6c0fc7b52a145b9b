"""Scores completions with reward models."""

from collections.abc import Callable

import torch
from torch.nn.utils.rnn import pad_sequence

from core.data.example import Message
from core.data.inference import scored_inputs
from core.data.template import RowError
from core.engine.batches import split
from core.errors import TuneryError
from core.graders import Answer
from core.models import sources
from core.models.config import context_length, load_config, sdpa_is_exact, skeleton
from core.models.loading import load_base
from core.models.lora import load_adapter
from core.models.tokenizer import starting_tokenizer
from core.spec.graders import RewardModelGrader
from core.spec.plan import Start
from core.spec.weights import Dtype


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
        self._tokenizer, self._dtype = starting_tokenizer(start), getattr(torch, dtype)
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
        rows = [self._fitted(self._inputs(messages, reply)) for messages, reply in exchanges]
        # A decoder finds the end of a padded row by its config's pad id. If it has none, rows are
        # scored one at a time, so that none is padded.
        pad_id = getattr(self._model.config.get_text_config(), "pad_token_id", None)
        batch = {
            name: pad_sequence(
                [torch.tensor(row[name]) for row in rows],
                batch_first=True,
                padding_value=pad_id if name == "input_ids" and pad_id else 0,
            )
            for name in rows[0]
        }
        scores, device = torch.zeros(len(rows)), self._model.device
        budget = 1 if pad_id is None else token_budget
        for some in split(batch | {"row": torch.arange(len(rows))}, budget):
            inputs = {name: some[name].to(device) for name in batch}
            with torch.autocast(device.type, self._dtype, enabled=self._dtype != torch.float32):
                scores[some["row"]] = self._model(**inputs).logits[:, 0].float().cpu()
        return scores.tolist()

    def _inputs(self, messages: list[Message], reply: str) -> dict[str, list[int]]:
        try:
            return scored_inputs(self._tokenizer, messages, reply)
        except RowError as error:
            raise TuneryError(
                f"A reward model's chat template refuses a conversation: {error.__cause__}. Fix "
                "the prompts, or choose another reward model.",
                code="grader_failed",
            ) from error

    def _fitted(self, inputs: dict[str, list[int]]) -> dict[str, list[int]]:
        if self.context is None or len(inputs["input_ids"]) <= self.context:
            return inputs
        self.has_cut = True
        # Keep the first token, because an encoder reads its score there.
        return {name: row[:1] + row[1 - self.context :] for name, row in inputs.items()}
