"""The worker's side of its child processes: starting one, reading its messages, and ending it."""

import json
import logging
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from core.protocol.hub import HubUser
from core.protocol.tasks import MESSAGE, Outcome, Update
from worker.process.environment import stage_environment
from worker.process.redaction import Redactor

READY, BEAT, STOP, LAPSED = b"R", b".", b"S", "lapsed"
logger = logging.getLogger("tunery")


class ForkServer:
    def __init__(
        self,
        gpus: list[str],
        patience_seconds: float,
        threads: int | None,
        key_variables: list[str],
    ) -> None:
        """`key_variables` hold the keys that stages use, and that must not reach their logs."""
        self._patience_seconds, self._key_variables = patience_seconds, key_variables
        own_threads = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        self._environment = own_threads | stage_environment(gpus)
        self._lock = threading.Lock()
        self._launch()

    def start(
        self,
        stage: str,
        task: Any,
        gpus: list[str],
        log: Callable[[bytes], None],
        hub_user: HubUser | None = None,
    ) -> "Child":
        lifeline, keepers_end = socket.socketpair()
        # A socket and not a pipe, because the chat process also receives requests on it.
        messages, messages_in = (end.detach() for end in socket.socketpair())
        output, output_in = os.pipe()
        child = Child(lifeline, messages, output, log, self._key_variables)
        try:
            with self._lock:
                self._wait_until_ready()
                socket.send_fds(
                    self._control, [b"F"], [keepers_end.fileno(), messages_in, output_in]
                )
        except BaseException:
            child.close()
            raise
        finally:
            keepers_end.close()
            os.close(messages_in)
            os.close(output_in)
        request = {"stage": stage, "task": task, "gpus": ",".join(gpus)}
        if hub_user:
            child.hide(hub_user.token)
            request["hub_user"] = hub_user.model_dump(mode="json")
        encoded = json.dumps(request | {"patience_seconds": self._patience_seconds}).encode()
        child.say(len(encoded).to_bytes(8) + encoded)
        return child

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def _launch(self) -> None:
        self._control, its_end = socket.socketpair()
        with its_end:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-m",
                    "worker.process.forkserver",
                    str(its_end.fileno()),
                ],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[its_end.fileno()],
                cwd="/",  # so that no hub id is taken for a folder
                start_new_session=True,
            )
        self._is_ready = False

    def _wait_until_ready(self) -> None:
        if self._process.poll() is not None:
            logger.warning("The fork server died; starting another.")
            self._control.close()
            self._launch()
        self._is_ready = self._is_ready or self._control.recv(1) == READY
        if not self._is_ready:
            raise RuntimeError("the training libraries do not import; see the worker's log")


class Child:
    """One stage's process. Closing this kills it."""

    def __init__(
        self,
        lifeline: socket.socket,
        messages: int,
        output: int,
        log: Callable[[bytes], None],
        key_variables: Sequence[str] = (),
    ) -> None:
        self.ending: str | None = None  # its exit code or LAPSED, once the keeper reports it
        self.pid: int | None = None  # from the process, in its first line
        self._lifeline, self._messages, self._output, self._log = lifeline, messages, output, log
        self._lines = {messages: Redactor(key_variables), output: Redactor(key_variables)}
        self._selector = selectors.DefaultSelector()
        for source in (lifeline, messages, output):
            self._selector.register(source, selectors.EVENT_READ)

    @property
    def is_running(self) -> bool:
        return self.ending is None

    def hide(self, token: str | None) -> None:
        """Removes a user's hub token from what the process writes from now on."""
        for redactor in self._lines.values():
            redactor.hide(token)

    def receive(self, seconds: float) -> list[Update | Outcome]:
        """Returns the messages that have arrived, waiting up to `seconds` if there are none."""
        return [MESSAGE.validate_json(line) for line in self.receive_lines(seconds)]

    def receive_lines(self, seconds: float) -> list[bytes]:
        ready = [key.fd for key, _ in self._selector.select(seconds)]
        # Read the keeper's report of the exit only once both pipes are drained.
        if ready == [self._lifeline.fileno()]:
            with suppress(OSError):
                self.ending = self._lifeline.recv(64).decode()
            self.ending = self.ending or str(-signal.SIGKILL)
        if self._output in ready:
            self._log(self._read(self._output))
        lines = self._read(self._messages).splitlines() if self._messages in ready else []
        if lines and self.pid is None:
            self.pid = int(lines.pop(0))
        return lines

    def send_line(self, line: bytes) -> None:
        """Sends a line to the stage. Keep it short, or a stage that is not reading blocks this."""
        with suppress(OSError):  # it has ended, which `receive` will find
            os.write(self._messages, line + b"\n")

    def say(self, word: bytes) -> None:
        """Sends bytes, such as `BEAT` or `STOP`, to the stage's keeper."""
        with suppress(OSError):  # it has ended, which `receive` will find
            self._lifeline.sendall(word)

    @property
    def how_it_ended(self) -> str:
        code = int(self.ending or 0)
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    def close(self) -> None:
        """Kills the process, and returns once it is dead, so that its device is really free."""
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.settimeout(30)
            self._lifeline.recv(64)
        self._selector.close()
        self._lifeline.close()
        os.close(self._messages)
        os.close(self._output)

    def _read(self, pipe: int) -> bytes:
        chunk = b""
        with suppress(ConnectionResetError):  # it ended with a line unread
            chunk = os.read(pipe, 2**16)
        if not chunk:
            self._selector.unregister(pipe)
        # A message ends with its line; a crash may leave half of one, which is dropped.
        return self._lines[pipe].feed(chunk, flush=not chunk and pipe == self._output)
