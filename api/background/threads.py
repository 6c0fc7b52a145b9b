"""Threads for work that waits on other people's servers, so that none of it waits for another."""

import logging
import threading
from collections import defaultdict
from collections.abc import Callable

from core.credentials import hide_credentials

logger = logging.getLogger("tunery")


class BackgroundThreads:
    def __init__(self) -> None:
        self._running: dict[str, set[str]] = defaultdict(set)

    def start(self, kind: str, key: str, work: Callable[[], None], most: int) -> None:
        """Unless this one is running, or `most` of its kind are. It is then asked for again."""
        running = self._running[kind]
        if key in running or len(running) >= most:
            return

        def run() -> None:
            try:
                work()
            except Exception as error:  # its lease runs out, and it is started again
                fault = hide_credentials(repr(error))[:500]
                logger.warning("Cannot tell %s of %s; trying on: %s", kind, key, fault)
            finally:
                running.discard(key)

        running.add(key)
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:
            running.discard(key)
            raise
