"""A process that holds one run of one tracker, and serves the API's requests over a socket."""

import os
import queue
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from importlib import import_module
from typing import BinaryIO

from api.background.trackers.run import Run
from core.protocol.trackers import REQUEST, Close, Log, Open, TrackerResponse
from core.trackers import missing_step

_GRACE_SECONDS = 10


def main() -> None:
    os.nice(5)
    connection = socket.socket(fileno=int(sys.argv[1]))
    connection.set_inheritable(False)  # or the library's children would keep it open after a crash
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(
        target=_listen, args=(connection.makefile("rb"), requests), daemon=True
    ).start()
    run = None
    while line := requests.get():
        try:
            run = _obey(run, REQUEST.validate_json(line))
            answer = TrackerResponse(position=run.position, url=run.url, path=run.path)
        except Exception as error:
            said = f"{type(error).__name__}: {error}".replace("\0", "")
            answer = TrackerResponse(error=said.encode(errors="replace").decode())
        with suppress(ConnectionError):
            connection.sendall(f"{answer.model_dump_json()}\n".encode())
    if run:
        run.abandon()


def _listen(lines: BinaryIO, requests: queue.SimpleQueue[bytes]) -> None:
    """Queues the API's requests. Once the API is gone it kills this process, even if it hangs."""
    with suppress(ConnectionError):
        for line in lines:
            requests.put(line)
    requests.put(b"")
    time.sleep(_GRACE_SECONDS)
    os.killpg(os.getpid(), signal.SIGKILL)


def _obey(run: Run | None, request: Open | Log | Close) -> Run:
    if isinstance(request, Open):
        kind = request.tracker.type
        if step := missing_step(kind):
            raise RuntimeError(f"It is no longer set up. Ask the operator to {step}.")
        return getattr(import_module(f"api.background.trackers.{kind}_run"), f"{kind.title()}Run")(
            request
        )
    assert run
    if isinstance(request, Close):
        run.close(request)
        return run
    run.log(request.points)
    for point in request.points:
        setattr(run.position, point.series, point.step)
    return run


if __name__ == "__main__":
    main()
