"""Calling a loaded plug-in on several completions at once, inside the plug-in's own process."""

import asyncio
import inspect
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from core.graders.answer import Answer, GraderFault, as_score

Outcome = dict[str, Any]  # with a `score`, or else a `fault`


class PluginCalls:
    """Scores all the completions of a request at once.

    A plain function that gets one completion runs in the main thread, so it may keep any state.
    An async function always runs on the same event loop, so it may keep its connections.
    """

    def __init__(self, grade: Callable[[Answer], Any], *, is_async: bool) -> None:
        self._grade, self._is_async, self._loop = grade, is_async, asyncio.new_event_loop()

    def __call__(self, answers: list[Answer]) -> list[Outcome]:
        if self._is_async:
            tasks = [self._loop.create_task(self._awaited(answer)) for answer in answers]
            return self._loop.run_until_complete(asyncio.gather(*tasks))
        if len(answers) == 1:
            return [self._called(answers[0])]
        with ThreadPoolExecutor(len(answers)) as threads:
            return list(threads.map(self._called, answers))

    def _called(self, answer: Answer) -> Outcome:
        try:
            return {"score": as_score(self._grade(answer))}
        except BaseException as error:  # a plug-in may call sys.exit
            return {"fault": fault_of(error)}

    async def _awaited(self, answer: Answer) -> Outcome:
        try:
            return {"score": as_score(await self._grade(answer))}
        except BaseException as error:
            return {"fault": fault_of(error)}


def is_async(function: Any) -> bool:
    """Whether the function, or the object's `__call__`, is defined with `async def`."""
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def fault_of(error: BaseException) -> str:
    """Returns what to tell the user of an exception in a grader, and logs its traceback."""
    if isinstance(error, GraderFault):
        return str(error)
    traceback.print_exception(error)
    cause = f"{type(error).__name__}: {str(error)[:500]}".rstrip(": .")
    return f"It raised {cause}. Fix the grader; the log has the traceback."
