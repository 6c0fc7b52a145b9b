"""The code that a job calls in its owner's own process, and how one call of it is run."""

import asyncio
import inspect
import json
import logging
import math
import reprlib
import threading
import traceback
from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from tunery.answer import Answer
from tunery.errors import TuneryError
from tunery.source_hash import source_hash

log = logging.getLogger("tunery.client")
Json = dict[str, Any]
MAX_RESULT_BYTES = 1_000_000  # a request may have a little more
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 30.0
SHOWN_FAILURES = 3  # whose tracebacks are logged, for each handler and type of exception


@dataclass(frozen=True)
class Handler:
    """Methods that a job can call. Each takes a call's JSON payload, and returns JSON."""

    name: str
    """Its kind and its name in the spec, such as `grader/sql`."""
    methods: Mapping[str, Callable[[Any], Any]]
    """Plain or async functions. A plain one runs in a thread, and async ones share a loop."""
    sha256: str
    """The hash of the user's code: see `source_hash`."""


class HandlerFault(Exception):
    """A method's own account of why it has no result. The job's error quotes it as it is."""


def grader_handler(name: str, function: Callable[..., Any]) -> Handler:
    """Returns the handler that scores completions with `function(answer, **args)`."""
    if not callable(function):
        message = f"The grader '{name}' must be a function, and is {reprlib.repr(function)}."
        raise TuneryError(message, code="invalid_value", param="graders")

    async def grade(payload: Json) -> float:
        answer = Answer.from_payload(payload["answer"])
        return _as_score(await call_function(function, answer, **payload["args"]))

    return Handler(f"grader/{name}", {"grade": grade}, source_hash(function))


def _as_score(value: Any) -> float:
    score = math.nan
    with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # an array, or a huge number
        if hasattr(type(value), "__float__") and not isinstance(value, str):
            score = float(value)
    if not math.isfinite(score):
        raise HandlerFault(f"It returned {reprlib.repr(value)}. It must return a finite number.")
    return score


async def call_function(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Calls a plain or an async function without blocking the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **keywords)
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*args, **keywords))
        except StopIteration as error:  # which asyncio cannot pass on
            future.set_exception(RuntimeError(repr(error)))
        except BaseException as error:
            future.set_exception(error)

    # A pool's threads are joined at exit, so a function that hangs would keep the process alive.
    threading.Thread(target=run, daemon=True).start()
    result = await asyncio.wrap_future(future)
    return await result if inspect.isawaitable(result) else result


class CallRunner:
    """Runs calls with their limits on concurrency and time, and their retries.

    Threads keep the time, so an async function that blocks its event loop still runs out of it.
    """

    def __init__(self, handlers: list[Handler]) -> None:
        self._handlers = {handler.name: handler for handler in handlers}
        self._pools: dict[tuple[str, int], ThreadPoolExecutor] = {}
        self._failures: dict[tuple[str, type], int] = {}
        self._closed: Future[None] = Future()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._run_loop, daemon=True).start()

    def start(self, call: Json) -> Future[Json]:
        """Returns a future of the call's result, in the form in which it is posted."""
        key = call["handler"], call["concurrency"]
        if key not in self._pools:
            self._pools[key] = ThreadPoolExecutor(call["concurrency"])
        return self._pools[key].submit(self._with_retries, call)

    def close(self) -> None:
        """Drops the calls that have not finished."""
        self._closed.set_result(None)
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _run_loop(self) -> None:
        self._loop.run_forever()
        if tasks := asyncio.all_tasks(self._loop):  # they have been cancelled
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._loop.close()

    def _with_retries(self, call: Json) -> Json:
        for tried in range(call["retries"]):
            if "error" not in (outcome := self._try(call)):
                return outcome
            wait([self._closed], min(FIRST_PAUSE_SECONDS * 2**tried, LONGEST_PAUSE_SECONDS))
        return self._try(call)

    def _try(self, call: Json) -> Json:
        if self._closed.done():
            raise CancelledError
        running: Future[Any] = asyncio.run_coroutine_threadsafe(self._outcome(call), self._loop)
        wait([running, self._closed], call["timeout_seconds"], return_when="FIRST_COMPLETED")
        if not running.cancel():
            return {"id": call["id"], **running.result()}
        if self._closed.done():
            raise CancelledError
        error = (
            f"It ran for over {call['timeout_seconds']:g} s on one call. Make it quicker, or raise "
            "its `timeout_seconds`."
        )
        return {"id": call["id"], "error": error, "timed_out": True}

    async def _outcome(self, call: Json) -> Json:
        try:
            method = self._handlers[call["handler"]].methods[call["method"]]
            payload = json.loads(json.dumps(call["payload"]))  # an earlier try may have changed it
            return {"result": _checked(await call_function(method, payload))}
        except HandlerFault as fault:
            return {"error": _storable(str(fault))}
        except BaseException as error:  # the function may call sys.exit
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._log(call["handler"], error)
            cause = f"{type(error).__name__}: {str(error)[:500]}".rstrip(": .")
            return {"error": _storable(f"It raised {cause}. Its process printed the traceback.")}

    def _log(self, handler: str, error: BaseException) -> None:
        key = handler, type(error)
        self._failures[key] = self._failures.get(key, 0) + 1
        if self._failures[key] <= SHOWN_FAILURES:
            kind, _, name = handler.partition("/")
            lines = "".join(traceback.format_exception(error)).rstrip()
            log.warning("The %s '%s' raised an exception.\n%s", kind, name, _escaped(lines))


def _checked(result: Any) -> Any:
    """Returns a copy of a result, or raises if a request could not carry it."""
    try:
        text = json.dumps(result, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise HandlerFault(f"Its result is not JSON: {error}.") from None
    if len(text) > MAX_RESULT_BYTES:
        raise HandlerFault(f"Its result is over {MAX_RESULT_BYTES:,} bytes as JSON. Shorten it.")
    return json.loads(text)


def _storable(text: str) -> str:
    return _escaped(text)[:2000]


def _escaped(text: str) -> str:
    """Escapes a NUL and half of a surrogate pair, which neither the service nor a log can hold."""
    return text.replace("\0", "\\0").encode(errors="backslashreplace").decode()
