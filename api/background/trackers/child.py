"""The API's side of a tracker's process, which may crash or hang at any point."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import psutil

from core.credentials import SERVICE_VARIABLES, hide_credentials
from core.protocol.trackers import Close, Log, Open, TrackerResponse

ANSWER_SECONDS = 180.0
_TICK_SECONDS = 0.25
_DEFAULTS = {
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # The feed tries again by itself. MLflow's own retries would only delay the user's warning.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "OMP_NUM_THREADS": "1",
}


class TrackerFailed(Exception):
    """A tracker failed. The message is safe to show to the job's owner."""


class TrackerProcess:
    """A child process for one tracker run. It calls `meanwhile` several times a second in waits."""

    def __init__(self, meanwhile: Callable[[], None], seconds: float = ANSWER_SECONDS) -> None:
        self._meanwhile, self._seconds = meanwhile, seconds
        # Docker Compose passes unset variables as empty ones, which the libraries misread.
        given = {k: v for k, v in os.environ.items() if v and not k.startswith(SERVICE_VARIABLES)}
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(_TICK_SECONDS)
        with theirs:
            self._process = psutil.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "api.background.trackers.process",
                    str(theirs.fileno()),
                ],
                env=_DEFAULTS | given,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # what the libraries print may hold credentials
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in [*self._process.children(recursive=True), self._process]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._process.wait()
        self._socket.close()

    def ask(self, request: Open | Log | Close) -> TrackerResponse:
        try:
            line = self._exchange(f"{request.model_dump_json()}\n".encode())
        except (EOFError, ConnectionError):
            raise TrackerFailed("Its process crashed.") from None
        answer = TrackerResponse.model_validate_json(line)
        if answer.error:
            raise TrackerFailed(" ".join(hide_credentials(answer.error).split())[:500])
        return answer

    def idle(self, seconds: float) -> None:
        for _ in range(round(seconds / _TICK_SECONDS)):
            self._meanwhile()
            time.sleep(_TICK_SECONDS)

    def _exchange(self, unsent: bytes) -> bytes:
        deadline, line = time.monotonic() + self._seconds, b""
        while not line.endswith(b"\n"):
            if time.monotonic() > deadline:
                raise TrackerFailed(f"It did not answer within {self._seconds:g} s.")
            self._meanwhile()
            with suppress(TimeoutError):
                if unsent:
                    unsent = unsent[self._socket.send(unsent) :]
                elif chunk := self._socket.recv(2**16):
                    line += chunk
                else:
                    raise EOFError
        return line
