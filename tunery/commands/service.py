"""Running the service."""

import json
import os
import subprocess
import sys
from typing import Annotated, Any

import typer

from tunery import installation
from tunery.commands import output
from tunery.errors import TuneryError
from tunery.together import run_together

Host = Annotated[str, typer.Option(help="The address to listen on; 0.0.0.0 for all.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 for any free one.")]
ShowKey = Annotated[bool, typer.Option("--show-key", help="Print the admin key at the start.")]
Devices = Annotated[
    str | None,
    typer.Option(help="`cpu`, or GPU numbers such as 0,2. By default all GPUs, else the CPU."),
]
Slots = Annotated[
    int | None,
    typer.Option(min=1, max=1024, help="On a CPU, how many equal devices to divide it into."),
]


def serve(
    host: Host = "127.0.0.1",
    port: Port = 8000,
    devices: Devices = None,
    slots: Slots = None,
    show_key: ShowKey = False,
) -> None:
    """Run the API and a worker together.

    Ctrl-C checkpoints running jobs and stops both."""
    _warn_of_overlap()
    commands = {
        "API": _api_command(host, port, show_key),
        "worker": [*_worker_command(devices, slots), "--exclusive"],
    }
    raise typer.Exit(run_together(commands))


def api(host: Host = "127.0.0.1", port: Port = 8000, show_key: ShowKey = False) -> None:
    """Run the API alone."""
    _warn_of_overlap()
    os.execv(sys.executable, _api_command(host, port, show_key))


def worker(devices: Devices = None, slots: Slots = None) -> None:
    """Run a worker alone."""
    _warn_of_overlap()
    os.execv(sys.executable, _worker_command(devices, slots))


def _warn_of_overlap() -> None:
    if installation.has_both():
        output.remark(f"Warning: {installation.OVERLAP} {installation.OVERLAP_FIX}")


def _api_command(host: str, port: int, show_key: bool) -> list[str]:
    flags = ["--show-key"] * show_key + ["--json"] * output.is_json
    return module("api", f"--host={host}", f"--port={port}", *flags)


def _worker_command(devices: str | None, slots: int | None) -> list[str]:
    options = {"devices": devices, "slots": slots}
    return module("worker", *(f"--{k}={v}" for k, v in options.items() if v is not None))


def result_of(command: list[str], doing: str) -> dict[str, Any]:
    """Runs one of the service's modules, and returns the JSON that it prints, or raises its error.

    `doing` starts the message for a module that ends without printing anything.
    """
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if not ended.stdout:
        message = f"{doing} stopped with exit code {ended.returncode}. Run it again."
        raise TuneryError(message, code="internal_error")
    result: dict[str, Any] = json.loads(ended.stdout)
    if error := result.get("error"):
        raise TuneryError(error["message"], code=error["code"])
    return result


def module(name: str, *arguments: str) -> list[str]:
    """Returns the command that runs a module of the service. Raises if that is not installed."""
    installation.require_service()
    # -P: the current folder may be a repository with an `api` or `core` of its own.
    return [sys.executable, "-P", "-m", name, *arguments]
