"""The entry point of a stage's process: it runs the stage, and writes its reports as JSON lines."""

import json
import os
import resource
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

# TRL imports each tracker that is installed, which takes seconds. Only the API feeds trackers.
sys.modules.update(dict.fromkeys(("mlflow", "trackio", "wandb")))  # type: ignore[arg-type]
# ruff: noqa: E402

from core.protocol.chat import ServingTask
from core.protocol.tasks import Outcome, Update
from core.serving.process import serve
from core.stages.dispatch import run_stage

PLAN_MEMORY_BYTES = 8 * 2**30


def run(request: dict[str, Any], messages: int) -> None:
    asked_to_stop: list[bool] = []
    signal.signal(signal.SIGTERM, lambda *_: asked_to_stop.append(True))
    if sys.platform == "linux":
        _limit(request["stage"])
    if request["stage"] == "chat":
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # it has nothing to save
        return serve(ServingTask.model_validate(request["task"]), socket.socket(fileno=messages))
    with os.fdopen(messages, "w", encoding="utf-8", buffering=1) as pipe:

        def send(message: Update | Outcome) -> None:
            pipe.write(message.model_dump_json() + "\n")

        send(run_stage(request["stage"], request["task"], send, lambda: bool(asked_to_stop)))


def _limit(stage: str) -> None:
    with suppress(OSError):
        # If the box runs out of memory, the kernel should kill chat first, then a job, and not the
        # service.
        Path("/proc/self/oom_score_adj").write_text("1000" if stage == "chat" else "500")
        if stage == "chat":
            Path("/proc/self/comm").write_text("tunery-chat")
    if stage == "plan":
        # A plan runs a user's template, which can ask for any amount of memory.
        most = psutil.Process().memory_info().data + PLAN_MEMORY_BYTES
        with suppress(ValueError):  # the operator has set a lower limit
            resource.setrlimit(resource.RLIMIT_DATA, (most, most))


def run_in_new_interpreter(request: dict[str, Any], messages: int) -> None:
    with tempfile.TemporaryFile("w+") as file:
        json.dump(request, file)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    os.set_inheritable(messages, True)
    os.execv(
        sys.executable, [sys.executable, "-P", "-u", "-m", "worker.process.stage", str(messages)]
    )


if __name__ == "__main__":
    run(json.load(sys.stdin), int(sys.argv[1]))
