"""Samples a chat request's completions, and cuts them into pieces that are safe to stream."""

import json
import math
import secrets
from collections.abc import Iterator
from typing import Any

from core.data import example
from core.data.inference import Conversations
from core.data.replies.format import Reply, ReplyFormat
from core.data.shapes.tools import parse_tools
from core.engine.diffusion import stream_unmasked
from core.engine.images import Images
from core.engine.sampler import Completion, Sampling, stream
from core.errors import TuneryError
from core.protocol.chat import FinishReason, FunctionCall, Piece, TokenLogprob, ToolCall
from core.serving.finding import Model
from core.serving.sizing import PREFILL_TOKENS
from core.spec.chat import ChatRequest

COLDEST = 1e-5  # below this, dividing the logits could overflow, and the draw is greedy anyway
_PART_OF_A_CHARACTER = "\ufffd"


def write(
    loaded: Any,
    model: Model,
    prompt: list[int],
    images: Images,
    request: ChatRequest,
    max_tokens: int,
) -> Iterator[list[Completion]]:
    """Yields the request's `n` completions, each time that they have grown."""
    assert model.conversations
    sampling = Sampling(
        max_new_tokens=max_tokens,
        stop_ids=model.stop_ids,
        decode=model.conversations.decode,
        temperature=request.temperature if request.temperature >= COLDEST else 0,
        top_p=request.top_p or 1,
        top_k=request.top_k if request.top_p else 1,
        stop_texts=request.stop,
        banned_ids=[prompt[image.start] for image in images[:1]],  # It would ask for an image.
    )
    seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
    seeds: list[tuple[int, ...]] = [(seed, index) for index in range(request.n)]
    if model.denoiser:
        denoiser = model.denoiser.changed(request.diffusion)
        return stream_unmasked(loaded, [prompt] * request.n, seeds, sampling, denoiser)
    return stream(
        loaded, [prompt] * request.n, seeds, sampling, PREFILL_TOKENS, images=[images] * request.n
    )


class CompletionStream:
    """Turns one growing completion into pieces of text, and remembers what has been sent."""

    def __init__(
        self,
        index: int,
        conversations: Conversations,
        stop_ids: list[int],
        request: ChatRequest,
        prompt: list[int],
    ) -> None:
        self._index, self._conversations = index, conversations
        self._stop_ids, self._request = stop_ids, request
        self._format, self._opening = (
            conversations.reply_format,
            conversations.reply_opening(prompt),
        )
        self._tools = parse_tools(request.tools) if request.tools else None
        if not request.separate_reasoning:
            spaces = tuple(filter(str.isspace, self._format.text_openings))
            self._format = ReplyFormat(text_openings=spaces, calls=self._format.calls)
            self._opening = ""
        self._reasoning_sent, self._text_sent = "", ""
        self._tokens_sent, self._has_ended = 0, False

    def piece(self, completion: Completion, *, is_last: bool = False) -> Piece | None:
        """Returns the new text that later tokens cannot change, or None if there is none."""
        if self._has_ended:
            return None
        if not all(map(math.isfinite, completion.log_probs[self._tokens_sent :])):
            raise not_a_number()
        self._has_ended = is_last or completion.finished
        reply = self._reply(completion.ids)
        reasoning = _beyond(self._reasoning_sent, reply.reasoning or "")
        text = _beyond(self._text_sent, reply.content)
        reason: FinishReason | None = None
        if self._has_ended:
            reason = (
                "length" if not completion.finished else "tool_calls" if reply.calls else "stop"
            )
        elif not (reasoning or text):
            return None
        logprobs = self._logprobs(completion) if self._request.logprobs else []
        self._reasoning_sent += reasoning
        self._text_sent += text
        self._tokens_sent = len(completion.ids)
        return Piece(
            index=self._index,
            text=text,
            reasoning=reasoning,
            logprobs=logprobs,
            tool_calls=list(map(_as_tool_call, reply.calls)),
            finish_reason=reason,
        )

    def _reply(self, ids: list[int]) -> Reply:
        text = self._conversations.decode(ids[:-1] if ids and ids[-1] in self._stop_ids else ids)
        stops = self._request.stop
        text = text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
        if not self._has_ended:  # its end may yet become a character or a stop text
            text = text.rstrip(_PART_OF_A_CHARACTER)
            begun = [n for stop in stops for n in range(1, len(stop)) if text.endswith(stop[:n])]
            text = text[: len(text) - max(begun, default=0)]
        return self._format.split(self._opening + text, self._tools, has_ended=self._has_ended)

    def _logprobs(self, completion: Completion) -> list[TokenLogprob]:
        found = []
        for at in range(self._tokens_sent, len(completion.ids)):
            if completion.ids[at] not in self._stop_ids:
                token = self._token_text(completion.ids[max(at - 1, 0) : at], completion.ids[at])
                whole = None if _PART_OF_A_CHARACTER in token else list(token.encode())
                found.append(
                    TokenLogprob(token=token, logprob=completion.log_probs[at], bytes=whole)
                )
        return found

    def _token_text(self, before: list[int], token: int) -> str:
        """Decodes a token after the one before it, as SentencePiece drops a leading space."""
        decode = self._conversations.decode
        lead, both = decode(before), decode([*before, token])
        return decode([token]) if _PART_OF_A_CHARACTER in lead else both.removeprefix(lead)


def _beyond(sent: str, text: str) -> str:
    return text[len(sent) :] if text.startswith(sent) else ""


def _as_tool_call(call: example.FunctionCall) -> ToolCall:
    arguments = json.dumps(call["arguments"], ensure_ascii=False)
    return ToolCall(
        id=secrets.token_hex(5)[:9],  # the one length that every template takes
        function=FunctionCall(name=call["name"], arguments=arguments),
    )


def not_a_number() -> TuneryError:
    message = "The model's output is NaN: its weights are damaged, or its training diverged."
    return TuneryError(f"{message} Try another checkpoint.", code="model_damaged", param="model")
