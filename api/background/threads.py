"""Runs each call to an outside server in its own thread, so that a slow one delays no other."""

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
        """Runs `work` in a thread, unless `key` or `most` threads of its kind are already running.

        Work that is skipped stays due, and the sweeper offers it again.
        """
        running = self._running[kind]
        if key in running or len(running) >= most:
            return

        def run() -> None:
            try:
                work()
            except Exception as error:  # it is started again when its lease runs out
                fault = hide_credentials(repr(error))[:500]
                logger.warning("Cannot notify %s of %s; will retry: %s", kind, key, fault)
            finally:
                running.discard(key)

        running.add(key)
        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:
            running.discard(key)
            raise
