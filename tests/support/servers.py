"""Real PostgreSQL and Redis servers, on free ports, for the length of a test."""

import os
import pwd
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pytest


def wait_for(condition, what, seconds=120):
    began = time.monotonic()
    while not (found := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"Timed out waiting for {what}."
        time.sleep(min(0.05 + waited / 20, 0.25))  # quick polling takes a fifth of a core
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def missing(what):
    """Skips the test because `what` is not installed, or fails it if REQUIRE_SERVERS is set."""
    (pytest.fail if os.environ.get("REQUIRE_SERVERS") else pytest.skip)(f"{what} is not installed")


def _program(name):
    debian = sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"))
    return str(debian[-1]) if debian else shutil.which(name) or missing(name)


def _accepts(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


class Redis:
    def __init__(self):
        self._program, self._port = _program("redis-server"), free_port()
        self.url = f"redis://127.0.0.1:{self._port}/0"

    def start(self):
        command = [self._program, "--bind", "127.0.0.1", "--port", str(self._port), "--save", ""]
        self._process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        wait_for(lambda: _accepts(self._port), "Redis")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.stop()
        self.start()


@contextmanager
def redis():
    server = Redis()
    server.start()
    try:
        yield server
    finally:
        server.stop()


class PostgreSQL:
    def __init__(self, folder):
        self._initdb, self._pg_ctl, port = _program("initdb"), _program("pg_ctl"), free_port()
        self.url = f"postgresql://tunery@127.0.0.1:{port}/postgres"
        self._data, self._settings = f"{folder}/data", f"-p {port} -h 127.0.0.1 -k {folder} -F"
        self._options = {"check": True, "stdout": subprocess.DEVNULL, "cwd": folder}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root
            self._options["user"] = pwd.getpwnam("nobody").pw_uid
            os.chown(folder, self._options["user"], -1)
        self._run(self._initdb, "-U", "tunery", "-A", "trust", "-E", "UTF8", "-N")

    def start(self):
        self._run(self._pg_ctl, "-o", self._settings, "-l", "log", "-w", "start")

    def stop(self):
        """Stops the server as a crash would, so that the next start recovers from the log."""
        self._run(self._pg_ctl, "-m", "immediate", "-w", "stop")

    def restart(self):
        self.stop()
        self.start()

    def _run(self, program, *arguments):
        subprocess.run([program, "-D", self._data, *arguments], **self._options)


@contextmanager
def postgresql_server():
    with tempfile.TemporaryDirectory() as folder:
        server = PostgreSQL(folder)
        server.start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def postgresql():
    """Runs a PostgreSQL server inside the block, and yields its URL."""
    with postgresql_server() as server:
        yield server.url
