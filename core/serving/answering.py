"""Serves one request in two steps: checks that need no weights, then the work on a device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from core.data.inference import blaming, read_prompt, scored_inputs
from core.engine.images import placed
from core.engine.sampler import Completion
from core.errors import TuneryError, unsupported
from core.models import sources
from core.protocol.chat import Began, Done, Piece, Prepared, Question, ServingTask
from core.serving.bounds import bounded_memory
from core.serving.finding import Finder, Model
from core.serving.loading import Loader
from core.serving.sizing import dtype_on, peak_bytes
from core.serving.writing import CompletionStream, not_a_number, write
from core.sizing.vision import Tower
from core.spec.chat import DEFAULT_MAX_TOKENS, ChatRequest, ScoreRequest
from core.spec.plan import Head

Send = Callable[[Began | Piece], None]
IsWanted = Callable[[], bool]


@dataclass(frozen=True)
class _Work:
    model: Model
    tokens: int  # of the longest sequence
    rows: int
    run: Callable[[Any, Send, IsWanted], Done]
    block: int = 0  # for diffusion, the positions of a row that one pass predicts
    tower: Tower | None = None  # if the request has images


class Answerer:
    def __init__(self, task: ServingTask) -> None:
        self._devices = {device.id: device for device in task.devices}
        self._finder, self._loader = Finder(task), Loader()
        self._work: _Work | None = None

    def prepare(self, question: Question) -> Prepared:
        """Checks a request and downloads its weights.

        Returns the memory it needs on each device.
        """
        request, trained, self._work = question.request, question.trained, None
        head: Head = "score" if isinstance(request, ScoreRequest) else "tokens"
        model = self._finder.find(request.model, trained, head)
        with bounded_memory():
            if isinstance(request, ScoreRequest):
                work = _scoring(model, request, trained.system_prompt if trained else None)
            else:
                work = _chatting(model, request)
        sizes = {
            d.id: peak_bytes(d, model, work.tokens, work.rows, work.block, work.tower)
            for d in self._devices.values()
        }
        fitting = {id: size for id, size in sizes.items() if size <= self._devices[id].memory_bytes}
        if not fitting:
            raise TuneryError(
                f"This needs about {min(sizes.values()) / 2**30:.1f} GiB on one device, and none "
                "has that much. Ask for fewer tokens or answers, or serve the model with vLLM.",
                code="does_not_fit",
                param="model",
            )
        sources.with_weights(model.start.base)  # here, so that no GPU is held for a download
        self._work = work
        return Prepared(base=model.base_key, memory_bytes=fitting)

    def proceed(self, device_id: str, send: Send, is_wanted: IsWanted) -> Done:
        """Loads the model on the device, and runs the request that `prepare` last accepted."""
        work, self._work, device = self._work, None, self._devices[device_id]
        assert work
        dtype = dtype_on(device, work.model)
        loaded = self._loader.load(work.model, dtype, device.kind)
        quantized = [work.model.quantization.method] if work.model.quantization else []
        send(Began(fingerprint="-".join([device.kind, dtype, *quantized])))
        return work.run(loaded, send, is_wanted)


def _chatting(model: Model, request: ChatRequest) -> _Work:
    conversations = model.conversations
    assert conversations
    _check_settings(model, request)
    encoder = model.images.for_request()
    prompt, spans = conversations.prompt_with_images(_turns(request), request.tools, encoder)
    images = placed([dict(span) for span in spans], encoder.store.inputs)
    left = (model.context or 2**31) - len(prompt)
    max_tokens = request.most_tokens or max(min(DEFAULT_MAX_TOKENS, left), 1)
    if max_tokens > left:
        fix = "Shorten the messages" + (", or ask for fewer tokens." if left > 0 else ".")
        fix += " Smaller images may take fewer tokens." if images else ""
        what = f"The prompt has {len(prompt)} tokens, and the answer up to {max_tokens}"
        raise _too_long(what, model, fix, "messages")
    # Built here, where memory is bounded, because a CompletionStream runs the chat template.
    answers = [
        CompletionStream(n, conversations, model.stop_ids, request, prompt)
        for n in range(request.n)
    ]

    def run(loaded: Any, send: Send, is_wanted: IsWanted) -> Done:
        completions: list[Completion] = []

        def send_pieces(*, is_last: bool) -> None:
            for answer, completion in zip(answers, completions, strict=True):
                if piece := answer.piece(completion, is_last=is_last):
                    send(piece)

        for completions in write(loaded, model, prompt, images, request, max_tokens):  # noqa: B007
            if not is_wanted():
                return Done()
            send_pieces(is_last=False)
        send_pieces(is_last=True)
        written = sum(len(completion.ids) for completion in completions)
        return Done(prompt_tokens=len(prompt), completion_tokens=written)

    if model.denoiser:
        sampler = model.denoiser.changed(request.diffusion).sampler
        masks = min(sampler.reply_length or left, left)
        return _Work(model, len(prompt) + masks, request.n, run, min(sampler.block_size, masks))
    tower = model.images.tower(encoder, spans)
    return _Work(model, len(prompt) + max_tokens, request.n, run, tower=tower)


def _check_settings(model: Model, request: ChatRequest) -> None:
    if request.diffusion and not model.denoiser:
        raise unsupported("diffusion", "This is not a diffusion model. Leave `diffusion` out.")
    if request.logprobs and model.denoiser:
        raise unsupported(
            "logprobs",
            "A diffusion model has no next-token probabilities. Leave `logprobs` out.",
        )


def _scoring(model: Model, request: ScoreRequest, system_prompt: str | None) -> _Work:
    prompt = read_prompt(_turns(request), system_prompt)
    with blaming("messages"):
        rows = (scored_inputs(model.tokenizer, prompt, reply) for reply in request.completions)
        lengths = [len(row["input_ids"]) for row in rows]
    if model.context and (longest := max(lengths)) > model.context:
        param = f"completions.{lengths.index(longest)}"
        raise _too_long(f"With the prompt, this has {longest} tokens", model, "Shorten it.", param)

    def run(loaded: Any, _: Send, is_wanted: IsWanted) -> Done:
        scores: list[float] = []
        for reply in request.completions:
            if not is_wanted():
                return Done()
            scores += loaded.score([(prompt, reply)], 1)
        if not all(map(math.isfinite, scores)):
            raise not_a_number()
        return Done(prompt_tokens=sum(lengths), scores=scores)

    return _Work(model, max(lengths), 1, run)


def _turns(request: ChatRequest | ScoreRequest) -> list[dict[str, Any]]:
    return [message.model_dump(exclude_none=True) for message in request.messages]


def _too_long(what: str, model: Model, fix: str, param: str) -> TuneryError:
    message = f"{what}, but the model's context is {model.context}. {fix}"
    return TuneryError(message, code="context_length_exceeded", param=param)
