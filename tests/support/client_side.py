"""Serves a job's calls straight from its files, for jobs that run without the service."""

import json
import secrets
import threading
from contextlib import contextmanager, suppress

from core.protocol.calls import BATCHES, CONNECTED, whole_files, write_json
from tunery.handlers import CallRunner, grader_handler


def connect(attempt_folder, handler, *connections):
    """Says, as a worker does, which connections' folders serve a handler, newest first."""
    for folder in connections:
        (folder / BATCHES).mkdir(parents=True, exist_ok=True)
    write_json(attempt_folder / CONNECTED, {"folders": {handler: list(connections)}})


def take_calls(connection):
    batches = whole_files(connection / BATCHES)
    calls = [call for path in batches for call in json.loads(path.read_bytes())]
    for path in batches:
        path.unlink()
    return calls


def post(connection, outcome):
    folder = connection / outcome["id"].partition("-")[0]
    defaults = {"result": None, "error": None, "timed_out": False}
    write_json(folder / secrets.token_hex(8), [defaults | outcome])


@contextmanager
def serving(attempt_folder, name, function):
    """Runs a client grader with the client's own code."""
    connection, ended = attempt_folder.parent / secrets.token_hex(8), threading.Event()
    runner = CallRunner([grader_handler(name, function)])
    connect(attempt_folder, f"grader/{name}", connection)

    def finish(future):
        with suppress(Exception):  # it was cancelled
            post(connection, future.result())

    def serve():
        while not ended.wait(0.005):
            for call in take_calls(connection):
                runner.start(call).add_done_callback(finish)

    (thread := threading.Thread(target=serve)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        runner.close()
