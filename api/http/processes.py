"""Runs the API as one process, or as several that share a port (`TUNERY_API_PROCESSES`).

With several, the parent serves no requests. It restarts its children and runs the only sweeper, so
webhooks and trackers are served once. The children wake that sweeper through a socket.
"""

import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.supervisors import Multiprocess

from api.app import create_app
from api.background.sweeper import Sweeper
from api.views.monitoring import SHARED_METRICS
from core.service import Service, open_or_exit

_OPTIONS: dict[str, Any] = {
    "log_level": "warning",
    "timeout_graceful_shutdown": 3,
    # Longer than clients keep an idle connection, so that none is closed just as it is reused.
    "timeout_keep_alive": 75,
}
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_START_SECONDS = 60  # a process that is silent for longer is replaced


def serve(service: Service, listener: socket.socket) -> None:
    """Serves requests until a stop signal arrives."""
    if service.settings.api_processes == 1:
        _serve_alone(service, listener)
    else:
        _serve_with_children(service, listener)


def _serve_alone(service: Service, listener: socket.socket) -> None:
    app = create_app(service)
    server = uvicorn.Server(uvicorn.Config(app, **_OPTIONS))
    app.state.is_stopping = lambda: server.should_exit
    app.state.sweeper.start()
    server.run([listener])


def _serve_with_children(service: Service, listener: socket.socket) -> None:
    sweeper = Sweeper(service)
    receiver, sender = socket.socketpair()

    def pass_on_notices() -> None:
        while receiver.recv(4096):
            sweeper.notify()

    sweeper.start()
    threading.Thread(target=pass_on_notices, daemon=True).start()
    config = uvicorn.Config(
        partial(_child_app, sender),
        factory=True,
        workers=service.settings.api_processes,
        timeout_worker_healthcheck=_START_SECONDS,
        **_OPTIONS,
    )
    with tempfile.TemporaryDirectory(prefix="tunery-metrics-") as folder:
        os.environ[SHARED_METRICS] = folder
        Multiprocess(config, [listener]).run()


class _ParentsSweeper:
    def __init__(self, sender: socket.socket) -> None:
        self._sender = sender

    def notify(self) -> None:
        with suppress(BlockingIOError, BrokenPipeError):  # it has wake-ups waiting, or has ended
            self._sender.send(b"!", socket.MSG_DONTWAIT)


def _child_app(sender: socket.socket) -> FastAPI:
    """Builds the application of one child. uvicorn has set its signal handlers by now."""
    stopping, stop_server = threading.Event(), signal.getsignal(signal.SIGTERM)

    def stop(*arguments: Any) -> None:
        assert callable(stop_server)
        stopping.set()
        stop_server(*arguments)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    threading.Thread(target=_stop_with_parent, daemon=True).start()
    app = create_app(open_or_exit("api"))
    app.state.sweeper, app.state.is_stopping = _ParentsSweeper(sender), stopping.is_set
    return app


def _stop_with_parent() -> None:
    """Stops this child when its parent ends or is killed, so that the port is freed."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.kill(os.getpid(), signal.SIGTERM)
