"""Runs one episode's calls on a thread of its own.

An environment may then keep what belongs to one thread, such as a SQLite connection.
"""

import asyncio
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any


class EpisodeThread:
    """A daemon thread. Python would wait at its exit for an executor's, even if a tool hangs."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        threading.Thread(target=self._work, daemon=True).start()

    async def call(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        """Returns the function's result. That of an `async` function is awaited on this loop."""
        future: Future[Any] = Future()
        self._calls.put((partial(function, *args, **keywords), future))
        result = await asyncio.wrap_future(future)
        return await result if inspect.isawaitable(result) else result

    def stop(self) -> None:
        """Ends the thread once its calls have returned."""
        self._calls.put(None)

    def _work(self) -> None:
        for function, future in iter(self._calls.get, None):
            if not future.set_running_or_notify_cancel():
                continue
            try:
                future.set_result(function())
            except (SystemExit, StopIteration) as error:  # asyncio cannot pass these on
                future.set_exception(RuntimeError(f"it raised {error!r}"))
            except Exception as error:
                future.set_exception(error)
