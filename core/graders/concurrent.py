"""Running work that mostly waits: several calls at once, each tried again if it fails."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

from core.graders.answer import GraderFault
from core.protocol.tasks import Reporter, WaitingForGraders

Item = TypeVar("Item")
Result = TypeVar("Result")
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 30.0
HEARTBEAT_SECONDS = 30.0


class LastingFault(GraderFault):
    """A failure that another try would not cure, such as a refused key."""


def with_retries(call: Callable[[], Result], retries: int) -> Result:
    """Returns the result of `call`. After a GraderFault it pauses and tries again, up to `retries`
    times, and each pause is twice as long as the one before."""
    for tried in range(retries):
        try:
            return call()
        except LastingFault:
            raise
        except GraderFault as fault:
            print(f"A grader failed, and is tried again. {fault}")
            time.sleep(min(FIRST_PAUSE_SECONDS * 2**tried, LONGEST_PAUSE_SECONDS))
    return call()


def run_concurrently(
    call: Callable[[Item], Result], items: Sequence[Item], *, concurrency: int, retries: int = 0
) -> list[Result]:
    """Returns the result for each item, in order, from up to `concurrency` threads.

    It raises the error of the first item that fails on every try, and starts no more items then.
    """

    def result_for(item: Item) -> Result:
        return with_retries(partial(call, item), retries)

    if min(concurrency, len(items)) <= 1:
        return [result_for(item) for item in items]
    with ThreadPoolExecutor(concurrency) as threads:
        return list(threads.map(result_for, items))


@contextmanager
def heartbeat(report: Reporter | None) -> Iterator[None]:
    """Tells the worker now and then that the block waits for graders, and so has not stalled."""
    ended = threading.Event()

    def beat() -> None:
        while report and not ended.wait(HEARTBEAT_SECONDS):
            report(WaitingForGraders())

    thread = threading.Thread(target=beat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
