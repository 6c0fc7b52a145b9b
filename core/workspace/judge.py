"""A judge that runs on the job's own device."""

import zlib
from collections.abc import Callable

import torch

from core.data.inference import Conversations
from core.data.tokens import tokenize
from core.data.vocabulary import TokenSettings, fit_vocabulary
from core.engine.sampler import Sampling, Seed, check_can_sample, sample
from core.errors import TuneryError, unsupported
from core.graders.answer import GraderFault
from core.graders.grader_set import LoadJudge
from core.graders.judge.scorer import Judgement, JudgeRequest
from core.models.config import context_length, load_config, own_stop_ids, skeleton
from core.models.loading import embedding_rows
from core.models.tokenizer import starting_tokenizer
from core.sizing.memory import cache_bytes
from core.sizing.shape import Shape
from core.spec.judge import JudgeGrader
from core.spec.plan import Start
from core.spec.weights import DTYPE_BYTES, Dtype
from core.workspace.frozen import load_frozen

PREFILL_TOKENS = 1024
# Asked a third time, a greedy judge would only repeat itself.
TEMPERATURE_OF_RETRIES = 0.7
Warn = Callable[[str], None]


def cache_room(shape: Shape, dtype: Dtype) -> int:
    """Returns the memory for a judge's cache. It writes as many judgements at once as fit there."""
    return min(max(shape.parameters * DTYPE_BYTES[dtype], 2**26), 2**31)


def judge_loader(starts: dict[str, Start], dtype: Dtype, device: str, warn: Warn) -> LoadJudge:
    """Returns a function that loads a grader's judge, given their weights by the graders' names."""
    return lambda grader: ModelJudge(grader, starts[grader.label], dtype, device, warn)


class JudgeFormat:
    """Encodes a judge's requests, and decodes what it writes. It loads no weights."""

    def __init__(self, grader: JudgeGrader, start: Start) -> None:
        self._grader, self._tokenizer = grader, starting_tokenizer(start)
        if start.head != "tokens" or not self._tokenizer.chat_template:
            raise unsupported(
                "model", f"'{grader.model}' is no chat model. Choose an instruction-tuned one."
            )
        config = load_config(start.base, start.config_overrides)
        outline = skeleton(start.base, config, "tokens")
        check_can_sample(outline)
        self.shape, self._context = Shape.of(outline), context_length(config) or 2**40
        if grader.max_tokens >= self._context:
            raise unsupported(
                "model", f"The judge's context is {self._context} tokens. Lower its max_tokens."
            )
        effort = grader.reasoning_effort
        asked = {"enable_thinking": False} if effort == "none" else {"reasoning_effort": effort}
        settings = TokenSettings(chat_template_args=asked if effort else {})
        stops = own_stop_ids([each for each in (start.adapter, start.base) if each], config)
        rows = max(embedding_rows(outline), len(self._tokenizer) if start.adapter else 0)
        vocabulary = fit_vocabulary(self._tokenizer, settings, rows, stops, lambda _: None)
        self.stop_ids = vocabulary.stop_ids
        self.conversations = Conversations(self._tokenizer, vocabulary, None)

    def prompt(self, request: JudgeRequest) -> list[int]:
        """Returns a request's tokens. Nothing is cut, since the judge must read all of it."""
        try:
            ids = self.conversations.prompt_ids([dict(each) for each in request.messages], [])
        except TuneryError as error:
            raise GraderFault(f"Its model's template refuses the request. {error}") from None
        ids += tokenize(self._tokenizer, [opening])[0] if (opening := self.opening(request)) else []
        if len(ids) + self._grader.max_tokens > self._context:
            raise GraderFault(
                f"Its request has {len(ids)} tokens, which with max_tokens "
                f"({self._grader.max_tokens}) is more than its context of {self._context}. Lower "
                "max_tokens, or choose a judge with a longer context."
            )
        return ids

    def judgement(self, request: JudgeRequest, prompt: list[int], written: str) -> str:
        """Returns what the judge wrote, without its thinking."""
        whole = self.conversations.reply_opening(prompt) + self.opening(request) + written
        return self.conversations.reply_format.split(whole, None).content

    def opening(self, request: JudgeRequest) -> str:
        """Returns the words that are written for the judge. One that thinks first gets none."""
        return "" if self.conversations.reply_format.thinking else request.opening


class ModelJudge:
    """Answers a grader's requests with a model that stays loaded."""

    def __init__(
        self, grader: JudgeGrader, start: Start, dtype: Dtype, device: str, warn: Warn
    ) -> None:
        self._grader, self._dtype, self._warn = grader, dtype, warn
        self._format = JudgeFormat(grader, start)
        self._model = load_frozen(start, dtype, device)

    def __call__(self, requests: list[JudgeRequest]) -> list[Judgement]:
        grader, form = self._grader, self._format
        prompts = [form.prompt(request) for request in requests]
        tries, longest = requests[0].tries, max(map(len, prompts)) + grader.max_tokens
        sampling = Sampling(
            max_new_tokens=grader.max_tokens,
            stop_ids=form.stop_ids,
            decode=form.conversations.decode,
            temperature=grader.temperature or (TEMPERATURE_OF_RETRIES if tries > 1 else 0),
            top_p=grader.top_p or 1,
            stop_texts=["\n"] if form.opening(requests[0]) else [],
        )
        each = cache_bytes(form.shape, self._dtype, longest) + 32 * form.shape.outputs
        at_once = min(max(cache_room(form.shape, self._dtype) // each, 1), grader.concurrency)
        seeds: list[Seed] = [
            (grader.seed or 0, tries, zlib.crc32(repr(ids).encode())) for ids in prompts
        ]
        dtype = getattr(torch, self._dtype)
        with torch.autocast(self._model.device.type, dtype, enabled=dtype != torch.float32):
            written = sample(
                self._model,
                prompts,
                seeds,
                sampling,
                PREFILL_TOKENS,
                at_once=at_once,
                notify=self._warn,
            )
        return [
            Judgement(form.judgement(request, prompt, sampling.text_of(one.ids)), one.finished)
            for request, prompt, one in zip(requests, prompts, written, strict=True)
        ]
