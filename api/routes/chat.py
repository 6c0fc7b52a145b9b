"""Trying a model: OpenAI's chat completions and list of models, and a reward model's scores."""

import json
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Body, Path
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.sse import format_sse_event

from api.http.dependencies import Caller, TheService
from api.http.errors import error_response, known_error
from api.http.paging import After, LongLimit, by_id
from api.http.relay import TheRelay, TryLater
from api.schemas.chat import (
    AssistantMessage,
    ChatCompletion,
    Choice,
    Logprobs,
    ModelView,
    Score,
    Scores,
    Usage,
)
from api.schemas.examples import MODEL
from api.schemas.jobs import Page
from core.errors import TuneryError
from core.protocol.chat import Began, Done, Piece
from core.service import Service
from core.spec.chat import ChatRequest, ScoreRequest
from core.store import aliases, catalog
from core.store.tables import Json, User

router = APIRouter(tags=["Chat"])
Replies = AsyncIterator[Began | Piece | Done | None]
_HELLO = {"model": MODEL, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32}
_STREAM: dict[int | str, dict[str, Any]] = {200: {"content": {"text/event-stream": {}}}}
_RETRY_SECONDS = {
    "limit_reached": 5,
    "no_room": 5,
    "no_worker": 30,
    "process_crashed": 1,
    "stalled": 1,
    "worker_lost": 5,
}
_STATUS = {"limit_reached": 429, "model_not_found": 404, "out_of_memory": 500}


@router.post("/chat/completions", response_model=ChatCompletion, responses=_STREAM)
async def create_chat_completion(
    asked: Annotated[ChatRequest, Body(examples=[_HELLO])], relay: TheRelay
) -> Any:
    """Complete a conversation with a base model, a job or a checkpoint, as OpenAI's route does. If
    jobs leave too little memory for it, the response is a 503 with `Retry-After`."""
    head = {"id": relay.id, "created": int(time.time()), "model": asked.model}
    try:
        await relay.ask(asked)
        replies = relay.replies()
        head["system_fingerprint"] = await _fingerprint(replies)
        if asked.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(
                _events(asked, head, replies), headers=headers, media_type="text/event-stream"
            )
        *pieces, done = [reply async for reply in replies if reply]
    except TuneryError as error:
        await relay.close()
        return _refusal(error)
    assert isinstance(done, Done)
    choices = [_choice(asked, index, pieces) for index in range(asked.n)]
    return ChatCompletion.model_validate(head | {"choices": choices, "usage": _usage(done)})


@router.post("/scores", response_model=Scores)
async def score_replies(asked: ScoreRequest, relay: TheRelay) -> Any:
    """Score completions of one prompt with a reward model. It runs and fails as chat does."""
    try:
        await relay.ask(asked)
        replies = relay.replies()
        fingerprint = await _fingerprint(replies)
        [done] = [reply async for reply in replies if isinstance(reply, Done)]
    except TuneryError as error:
        await relay.close()
        return _refusal(error)
    scores = [Score(index=index, score=score) for index, score in enumerate(done.scores)]
    return Scores(
        data=scores, model=asked.model, system_fingerprint=fingerprint, usage=_usage(done)
    )


@router.get("/models")
def list_models(
    service: TheService, user: Caller, after: After = None, limit: LongLimit = 10_000
) -> Page[ModelView]:
    """List the base models that jobs have named or that are in `TUNERY_MODEL_ROOTS`. Then, from the
    newest 1,000 jobs that the caller can see, list the succeeded jobs and all checkpoints."""
    return by_id(_models(service, user), after, limit)


@router.get("/models/{model:path}", response_model=ModelView)
def get_model(
    model: Annotated[str, Path(description="A model's id, slashes and all.")],
    service: TheService,
    user: Caller,
) -> Any:
    """Get one model from that list, or an older job or checkpoint."""
    try:
        with service.database.read() as tx:
            named = aliases.resolve(tx, user, model)
    except TuneryError as error:
        return _refusal(error)
    views = _models(service, user, named if catalog.is_trained(named) else None)
    found = next((view for view in views if view.id == model), None)
    return found or _refusal(catalog.unknown(model))


def _models(service: Service, user: User, named: str | None = None) -> list[ModelView]:
    with service.database.read() as tx:
        entries = catalog.entries(tx, user, named)
    folders = [] if named else catalog.folders_in(service.settings.model_roots)
    return [
        ModelView(
            id=entry.id,
            created=int(entry.created_at),
            owned_by=entry.owner or "system",
            kind=entry.kind,
            job_id=entry.job_id,
            name=entry.name,
            algorithm=entry.algorithm,
            step=entry.step,
        )
        for entry in dict.fromkeys([*folders, *entries])
    ]


async def _fingerprint(replies: Replies) -> str:
    """Waits until the model is loaded, and returns its fingerprint.

    No response has started by then, so most errors still get their own HTTP status.
    """
    while not isinstance(reply := await anext(replies), Began):
        pass
    return reply.fingerprint


def _choice(asked: ChatRequest, index: int, replies: list[Any]) -> Choice:
    pieces: list[Piece] = [piece for piece in replies if piece.index == index]
    text, last = "".join(piece.text for piece in pieces), pieces[-1]
    tokens = [token for piece in pieces for token in piece.logprobs]
    return Choice(
        index=index,
        message=AssistantMessage(
            content=text if text or not last.tool_calls else None,
            reasoning_content="".join(piece.reasoning for piece in pieces) or None,
            tool_calls=last.tool_calls or None,
        ),
        logprobs=Logprobs(content=tokens) if asked.logprobs else None,
        finish_reason=last.finish_reason,
    )


async def _events(asked: ChatRequest, head: Json, replies: Replies) -> AsyncIterator[bytes]:
    def chunk(*choices: Json, **rest: Any) -> bytes:
        body = head | {"object": "chat.completion.chunk", "choices": choices} | rest
        return format_sse_event(data_str=json.dumps(body))

    for index in range(asked.n):
        opening = {"role": "assistant", "content": ""}
        yield chunk({"index": index, "delta": opening, "finish_reason": None})
    try:
        async for reply in replies:
            if reply is None:
                yield format_sse_event(comment="still here")
            elif isinstance(reply, Piece):
                yield chunk(_delta(asked, reply))
            elif isinstance(reply, Done) and getattr(asked.stream_options, "include_usage", False):
                yield chunk(usage=_usage(reply).model_dump())
    except Exception as error:  # a stream that simply ended would look like a whole completion
        yield format_sse_event(data_str=bytes(_refusal(known_error(error)).body).decode())
        if not isinstance(error, TuneryError):
            raise
    else:
        yield format_sse_event(data_str="[DONE]")


def _delta(asked: ChatRequest, piece: Piece) -> Json:
    calls = [{"index": n, **call.model_dump()} for n, call in enumerate(piece.tool_calls)]
    delta = {"reasoning_content": piece.reasoning, "content": piece.text, "tool_calls": calls}
    return {
        "index": piece.index,
        "delta": {name: value for name, value in delta.items() if value},
        "logprobs": Logprobs(content=piece.logprobs).model_dump() if asked.logprobs else None,
        "finish_reason": piece.finish_reason,
    }


def _usage(done: Done) -> Usage:
    read, written = done.prompt_tokens, done.completion_tokens
    return Usage(prompt_tokens=read, completion_tokens=written, total_tokens=read + written)


def _refusal(error: TuneryError) -> JSONResponse:
    """Returns an error response that says whether to retry, and when.

    The `openai` client retries after any 5xx unless it is told not to.
    """
    seconds = error.seconds if isinstance(error, TryLater) else _RETRY_SECONDS.get(error.code)
    if seconds:
        return error_response(error, _STATUS.get(error.code, 503), {"Retry-After": str(seconds)})
    return error_response(error, _STATUS.get(error.code), {"x-should-retry": "false"})
