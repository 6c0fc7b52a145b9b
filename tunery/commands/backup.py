"""Backing up the service and restoring it, on its box."""

import json
import subprocess
from pathlib import Path
from typing import Annotated

import typer

from tunery.commands import output
from tunery.commands.service import module
from tunery.errors import TuneryError


def backup(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new or empty folder.")],
) -> None:
    """Back up the database and files, even while running."""
    _run("backup", folder, "Backed up")


def restore(
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="What `backup` wrote.")],
) -> None:
    """Restore a backup into an unused home and database."""
    _run("restore", folder, "Restored")


def _run(action: str, folder: Path, done: str) -> None:
    command = module("core.backup", action, str(folder.absolute()))
    with output.busy("Copying"):
        ended = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if not ended.stdout:
        message = f"The {action} stopped with exit code {ended.returncode}. Run it again."
        raise TuneryError(message, code="internal_error")
    result = json.loads(ended.stdout)
    if error := result.get("error"):
        raise TuneryError(error["message"], code=error["code"])
    for warning in result["warnings"]:
        output.remark(f"Warning: {warning}")
    output.emit(result)
    counts = f"jobs: {result['jobs']}, files: {result['files']}, {output.size(result['bytes'])}"
    output.say(f"{done} to {result['path']} ({counts}).")
