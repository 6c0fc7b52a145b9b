"""Trainers in processes of their own, which take a step each time that they are told to."""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from core.sizing.peak import keep_heap, peak_memory_bytes
from worker.process.environment import stage_environment

_forks = get_context("forkserver")


@dataclass(frozen=True)
class Step:
    seconds: float
    peak_bytes: int
    metrics: dict[str, float]  # `loss`, and for GRPO `completion_tokens`, the mean length


class ContenderError(Exception):
    """A trainer's process has ended early. The message is the end of its log."""


def share_imports() -> None:
    """Makes every trainer a fork of one process, as a worker's jobs are.

    They then start at once, and have the same libraries and a worker's allocator settings.
    """
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[:1]
    os.environ.update(stage_environment(gpus if torch.cuda.is_available() else []))
    _forks.set_forkserver_preload(["benchmarks.speed.contenders"])


def run_apart(function: Callable[..., None], *arguments: Any) -> None:
    """Runs a function in a process of its own, so that it leaves nothing on a GPU."""
    process = _forks.Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise ContenderError(f"{function.__name__} ended with status {process.exitcode}.")


class Clock:
    """The trainer's end of the connection: it times each step, and waits between steps."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._began = connection, 0.0

    def begin(self) -> None:
        """Says that the trainer has loaded, and returns when its first step may begin."""
        self._wait(None)

    def end_step(self, metrics: dict[str, float]) -> None:
        """Sends the step's figures, and returns when the next may begin."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._wait(Step(time.perf_counter() - self._began, peak_memory_bytes(), metrics))

    def _wait(self, step: Step | None) -> None:
        self._connection.send(step)
        self._connection.recv()
        self._began = time.perf_counter()


class Contender:
    """The benchmark's handle on a trainer's process, which runs `trainer(clock, *arguments)`."""

    def __init__(self, log: Path, trainer: Callable[..., None], *arguments: Any) -> None:
        self._log, (self._connection, theirs) = log, _forks.Pipe()
        self._process = _forks.Process(target=_run, args=(log, theirs, trainer, *arguments))
        self._process.start()
        theirs.close()

    def wait_until_loaded(self) -> None:
        self._receive()

    def load_next(self) -> None:
        """For a process that runs several trainers: lets one end, and waits for the next."""
        self._connection.send(None)
        self._receive()

    def step(self) -> Step:
        self._connection.send(None)
        return self._receive()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _receive(self) -> Any:
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            ended = f"{self._log.stem} ended with status {self._process.exitcode}."
            raise ContenderError(f"{ended}\n{self._log.read_text()[-3000:]}") from None


def _run(log: Path, connection: Connection, trainer: Callable[..., None], *arguments: Any) -> None:
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak
    keep_heap("cpu")  # Tunery's passes ask for this, so TRL gets it too
    trainer(Clock(connection), *arguments)
