"""Calls from a job's process to handlers in its owner's own process.

`core.protocol.calls` describes the files that carry them to and from the API.
"""

import itertools
import json
import secrets
import threading
import time
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from core.folders import remove
from core.graders.failures import CallFailed, CallTimedOut, ClientGone
from core.protocol.calls import BATCHES, CONNECTED, Call, Connected, whole_files, write_json
from core.spec.client_handlers import described

SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.002, 0.025
CALLS_IN_A_BATCH = 256
# The owner's process enforces each call's time limit. This much later, it is taken to be stuck.
SILENCE_SECONDS = 600


@dataclass
class _Session:
    connection: Path | None = None  # the folder that its first call was sent to


@dataclass
class _Pending:
    call: Call
    session: _Session | None
    future: Future[Any] = field(default_factory=Future)
    connection: Path | None = None  # the folder that it was sent to


class Channel:
    """Sends calls in batches, and completes their futures. Any thread may use it.

    A thread of its own runs only while some call has no result.
    """

    def __init__(self, attempt_folder: Path) -> None:
        self._connected = attempt_folder / CONNECTED
        self._id, self._numbers = secrets.token_hex(8), itertools.count()
        self._lock, self._submitted = threading.Lock(), threading.Event()
        self._pending: dict[str, _Pending] = {}
        self._sessions: dict[str, _Session] = {}
        self._is_running, self._active_at = False, 0.0

    def submit(
        self,
        handler: str,
        method: str,
        payload: Any,
        *,
        session: str | None = None,
        timeout_seconds: float = 60,
        retries: int = 0,
        concurrency: int = 64,
    ) -> Future[Any]:
        """Starts a call, and returns a future of its result. That may raise CallFailed or
        ClientGone.

        All calls of one `session` go to the same process. A call without a session goes to another
        process if its own has gone.
        """
        call = Call(
            id=f"{self._id}-{next(self._numbers)}",
            handler=handler,
            method=method,
            payload=payload,
            timeout_seconds=timeout_seconds,
            retries=retries,
            concurrency=concurrency,
        )
        own = None if session is None else self._sessions.setdefault(session, _Session())
        pending = _Pending(call, own)
        pending.future.set_running_or_notify_cancel()  # a call cannot be taken back
        with self._lock:
            self._pending[call.id] = pending
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._run, daemon=True).start()
        self._submitted.set()
        return pending.future

    def end_session(self, session: str) -> None:
        """Forgets a session's process. Calls that were already submitted still go to it."""
        self._sessions.pop(session, None)

    def _run(self) -> None:
        while True:
            self._submitted.clear()
            with self._lock:
                waiting = list(self._pending.values())
                if not waiting:
                    self._is_running = False
                    return
            try:
                self._receive({each.connection for each in waiting if each.connection})
                self._send([each for each in waiting if not each.future.done()])
            except Exception as error:  # such as a full disk, which the callers must hear of
                for each in waiting:
                    self._finish(each.call.id, error=error)
            quiet = time.monotonic() - self._active_at
            self._submitted.wait(min(SHORTEST_PAUSE_SECONDS + quiet / 50, LONGEST_PAUSE_SECONDS))

    def _receive(self, connections: set[Path]) -> None:
        for path in [path for each in connections for path in whole_files(each / self._id)]:
            try:
                results = json.loads(path.read_bytes())
            except FileNotFoundError:  # the connection has just been closed
                continue
            remove(path)
            self._active_at = time.monotonic()
            for each in results:
                failure = CallTimedOut if each["timed_out"] else CallFailed
                error = None if each["error"] is None else failure(each["error"])
                self._finish(each["id"], each["result"], error)

    def _send(self, waiting: list[_Pending]) -> None:
        """Sends the calls that no live connection has, and fails those that none can take."""
        live, batches = self._live_connections(), defaultdict(list)
        for each in waiting:
            folders = live.get(each.call.handler, [])
            if each.connection in folders:
                self._check_is_not_stuck(each)
            elif connection := _connection_for(each.session, folders):
                batches[connection].append(each)
            else:
                gone = f"No process serves the {described(each.call.handler)} any more."
                self._finish(each.call.id, error=ClientGone(gone))
        for connection, calls in batches.items():
            for first in range(0, len(calls), CALLS_IN_A_BATCH):
                self._write(connection, calls[first : first + CALLS_IN_A_BATCH])

    def _live_connections(self) -> dict[str, list[Path]]:
        try:
            return Connected.model_validate_json(self._connected.read_bytes()).folders
        except FileNotFoundError:
            return {}

    def _write(self, connection: Path, batch: list[_Pending]) -> None:
        name = f"{self._id}-{next(self._numbers):012}"
        # The folder is missing if the connection has just been closed, as the worker will say.
        with suppress(FileNotFoundError):
            (connection / self._id).mkdir(exist_ok=True)
            write_json(connection / BATCHES / name, [each.call.model_dump() for each in batch])
        self._active_at = time.monotonic()
        for each in batch:
            each.connection = connection

    def _check_is_not_stuck(self, pending: _Pending) -> None:
        call, silence = pending.call, time.monotonic() - self._active_at
        if silence > call.timeout_seconds * (call.retries + 1) + SILENCE_SECONDS:
            stuck = f"Its process has sent no result for {silence:.0f} s. Restart that process."
            self._finish(call.id, error=CallTimedOut(stuck))

    def _finish(self, call_id: str, result: Any = None, error: Exception | None = None) -> None:
        with self._lock:
            pending = self._pending.pop(call_id, None)  # a result may arrive twice
        if pending and error:
            pending.future.set_exception(error)
        elif pending:
            pending.future.set_result(result)


def _connection_for(session: _Session | None, live: list[Path]) -> Path | None:
    """Returns the newest live connection or, for a session, its own as long as that lives."""
    newest = live[0] if live else None
    if session is None:
        return newest
    session.connection = session.connection or newest
    return session.connection if session.connection in live else None
