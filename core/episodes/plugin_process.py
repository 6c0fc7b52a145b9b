"""Runs an operator's environment in a process of its own, which takes many calls at once."""

import itertools
import json
import os
import subprocess
import threading
import time
import weakref
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from core.episodes.calls import GRACE_SECONDS, Json
from core.graders.answer import GraderFault
from core.graders.plugins import find_plugin
from core.graders.process import START_SECONDS, spawn
from core.protocol.tasks import Access
from core.spec.environment import EnvironmentSpec


class PluginProcess:
    """The process ends when this is closed or dropped, or when its caller ends."""

    def __init__(self, environment: EnvironmentSpec, access: Access) -> None:
        assert environment.plugin
        source = find_plugin(environment.plugin, access.grader_roots)
        self._pipe, its_pipe = Pipe()
        its_lifeline, lifeline = os.pipe()
        with its_pipe, os.fdopen(its_lifeline, "rb"):
            process = spawn("core.episodes.plugin_child", [its_pipe.fileno(), its_lifeline])
        self.close = weakref.finalize(self, _end, process, lifeline)
        self._numbers, self._replies = itertools.count(), _Replies(self._pipe, process)
        # The first request has no method: it names the plug-in to load.
        loaded = self._send((source, environment.concurrency), START_SECONDS).result()
        self.tools: list[Json] = loaded["tools"]
        self.sha256: str = loaded["sha256"]

    def submit(self, method: str, call: Json) -> Future[Any]:
        return self._send((method, call), call["seconds"] + GRACE_SECONDS)

    def forget(self, episode: str) -> None:
        """Does nothing, since all episodes are in the one process."""

    def _send(self, request: tuple[Any, Any], seconds: float) -> Future[Any]:
        number = next(self._numbers)
        future = self._replies.expect(number, seconds)
        with suppress(OSError):  # The process has ended, which the future will say.
            self._pipe.send((number, *request))
        return future


class _Replies:
    """Completes the calls' futures from a thread. All fail if the process ends or hangs."""

    def __init__(self, pipe: Connection, process: subprocess.Popen[bytes]) -> None:
        self._pipe, self._process, self._lock = pipe, process, threading.Lock()
        self._waiting: dict[int, tuple[Future[Any], float]] = {}
        self._fault: GraderFault | None = None
        self._active_at = time.monotonic()
        threading.Thread(target=self._read, daemon=True).start()

    def expect(self, number: int, seconds: float) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if self._fault:
                future.set_exception(self._fault)
                return future
            if not self._waiting:
                self._active_at = time.monotonic()
            self._waiting[number] = future, seconds
        return future

    def _read(self) -> None:
        try:
            while not self._has_hung():
                if self._pipe.poll(1):
                    self._complete(json.loads(self._pipe.recv_bytes()))
            self._process.kill()
            cause = "Its process stopped answering, and was ended."
        except (EOFError, OSError):
            cause = f"Its process ended with status {self._process.wait()}."
        with self._lock:
            self._fault = GraderFault(f"{cause} Fix the plug-in; the log has what it printed.")
        for future, _ in self._waiting.values():
            future.set_exception(self._fault)

    def _complete(self, reply: Json) -> None:
        with self._lock:
            future, _ = self._waiting.pop(reply["number"])
            self._active_at = time.monotonic()
        if "fault" in reply:
            future.set_exception(GraderFault(reply["fault"]))
        else:
            future.set_result(reply["result"])

    def _has_hung(self) -> bool:
        with self._lock:
            limits = [seconds for _, seconds in self._waiting.values()]
            return bool(limits) and time.monotonic() - self._active_at > max(limits)


def _end(process: subprocess.Popen[bytes], lifeline: int) -> None:
    process.kill()
    process.wait()
    os.close(lifeline)
