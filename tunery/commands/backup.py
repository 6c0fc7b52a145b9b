"""Backing up the service and restoring it, on its box."""

from pathlib import Path
from typing import Annotated

import typer

from tunery.commands import output
from tunery.commands.service import module, result_of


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
        result = result_of(command, f"The {action}")
    for warning in result["warnings"]:
        output.remark(f"Warning: {warning}")
    output.emit(result)
    counts = f"jobs: {result['jobs']}, files: {result['files']}, {output.size(result['bytes'])}"
    output.say(f"{done} to {result['path']} ({counts}).")
