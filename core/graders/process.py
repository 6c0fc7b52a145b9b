"""A grader in an interpreter of its own, where a hang or a crash can be told and ended.

Plug-ins, patterns, schemas and SymPy run there: we do not control what they cost.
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
# These ask a job to save and stop, for which it must be able to finish its step.
STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class OutOfTime(GraderFault):
    """The grader reached its time limit, and its process was ended."""


class GraderProcess:
    """Started once, and again only after a fault has ended it. For one thread at a time."""

    def __init__(self, grader: Isolated, source: Source | None = None) -> None:
        self._grader, self._source = grader, source
        self._start()

    def call(self, request: Any) -> Any:
        """Returns the grader's reply to a request, which for most graders is an `Answer`."""
        if not self._stop.alive:
            self._start()
        # The others are limited in processor time instead, by the child's own timer.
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
            self._process = _spawn([its.enter_context(its_socket).fileno(), its_lifeline])
            ours.callback(self._process.wait)
            ours.callback(self._process.kill)
            self._stop = weakref.finalize(self, ours.pop_all().close)
        late = "It took too long to load. Make it smaller or quicker."
        self._ask((self._grader, self._source), START_SECONDS, late)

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
            self.close()  # or a late reply would pass for the next answer's
            if isinstance(error, TimeoutError | subprocess.TimeoutExpired):
                raise OutOfTime(late) from None
            raise
        reply = json.loads(line)
        if "fault" in reply:
            self.close()
            raise GraderFault(reply["fault"])
        return reply["result"]


def _spawn(descriptors: list[int]) -> subprocess.Popen[bytes]:
    """Not a fork, since the caller may hold CUDA and OpenMP state."""
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path),
        "PYTHONHASHSEED": "0",  # the order of sets, for a resumed job
        "CUDA_VISIBLE_DEVICES": "",  # the plan gives the trainer all of the device's memory
    }
    command = [sys.executable, "-P", "-u", "-m", "core.graders.child"]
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
    return f"Its process {how}. Mend the grader; the log has what it printed."
