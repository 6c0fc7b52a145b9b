"""Runs a grader in a process of its own, where a hang or a crash can be detected and ended.

Plug-ins, patterns, schemas and SymPy run there, because we do not control what they cost.
"""

import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from core.graders.answer import GraderFault
from core.graders.plugins import Source
from core.spec.graders import JsonGrader, MathGrader, PythonGrader, RegexGrader

Isolated = RegexGrader | JsonGrader | MathGrader | PythonGrader
START_SECONDS = 300.0
# These signals ask a job to save and stop. Graders ignore them, so that it can finish its step.
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class OutOfTime(GraderFault):
    """The grader reached its time limit, and its process was ended."""


class GraderProcess:
    """A grader's process, which is restarted only after a failure. It is not thread-safe."""

    def __init__(self, grader: Isolated, source: Source | None = None) -> None:
        self._grader, self._source = grader, source
        self.loaded: Any = None  # what a plug-in's process said of itself when it last started
        self._start()

    def call(self, request: Any) -> Any:
        """Returns the grader's result for a request, such as an `Answer` or a list of them."""
        if not self._stop.alive:
            self._start()
        # Only plug-ins have a wall-time limit. The child limits the others' processor time.
        seconds = self._grader.timeout_seconds if isinstance(self._grader, PythonGrader) else None
        return self._ask(
            request,
            seconds,
            f"It ran for over {self._grader.timeout_seconds:g} s on one answer. Make it quicker, "
            "or raise its `timeout_seconds`.",
        )

    def close(self) -> None:
        self._stop()

    def _start(self) -> None:
        self._socket, its_socket = socket.socketpair()
        its_lifeline, lifeline = os.pipe()
        with ExitStack() as ours, ExitStack() as its:
            ours.callback(os.close, lifeline)
            ours.enter_context(self._socket)
            self._replies = ours.enter_context(self._socket.makefile("rb"))
            its.callback(os.close, its_lifeline)
            descriptors = [its.enter_context(its_socket).fileno(), its_lifeline]
            self._process = spawn("core.graders.child", descriptors)
            ours.callback(self._process.wait)
            ours.callback(self._process.kill)
            self._stop = weakref.finalize(self, ours.pop_all().close)
        late = "It took too long to load. Make it smaller or quicker."
        self.loaded = self._ask((self._grader, self._source), START_SECONDS, late)

    def _ask(self, request: Any, seconds: float | None, late: str) -> Any:
        try:
            self._socket.settimeout(seconds)
            try:
                self._socket.sendall(pickle.dumps(request))
                line = self._replies.readline()
            except ConnectionError:
                line = b""
            if not line:
                code = self._process.wait(seconds)
                raise OutOfTime(late) if code == -signal.SIGPROF else GraderFault(_ending(code))
        except BaseException as error:
            self.close()  # or a late result would be taken for the next request's
            if isinstance(error, TimeoutError | subprocess.TimeoutExpired):
                raise OutOfTime(late) from None
            raise
        reply = json.loads(line)
        if "fault" in reply:
            self.close()
            raise GraderFault(reply["fault"])
        return reply["result"]


def spawn(module: str, descriptors: list[int]) -> subprocess.Popen[bytes]:
    """Runs a module in a new interpreter. A fork would inherit CUDA and OpenMP state."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
        "PYTHONHASHSEED": "0",  # so that a resumed job sees sets in the same order
        "CUDA_VISIBLE_DEVICES": "",  # the plan gives the trainer all of the device's memory
    }
    command = [sys.executable, "-P", "-u", "-m", module]
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # until it has handlers
    try:
        return subprocess.Popen(
            [*command, *map(str, descriptors)],
            env=environment,
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _ending(code: int) -> str:
    how = f"exited with status {code}"
    if code < 0:
        how = f"was ended by a signal ({signal.strsignal(-code)})"
    return f"Its process {how}. Fix the grader; the log has what it printed."
