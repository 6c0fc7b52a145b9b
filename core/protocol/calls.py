"""The calls that a job makes to handlers in its owner's own process, and the files that carry them.

A job's process and the API exchange files, so a call takes no lock on the database and leaves no
text in it. Each connection of a user's process has a folder:

batches/<channel>-<number>   calls, until the user's process confirms that it has them
<channel>/<random>           results, until the job's process that made the calls has read them
"""

import json
import secrets
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from core.spec.base import Record

CLIENT_GONE = "client_gone"  # the error code after which a job waits, and does not fail
BATCHES = "batches"
CONNECTED = "connected.json"  # in an attempt's folder: see `Connected`
_TRIAL = "trial-calls.json"  # in a plan's output


class Call(Record):
    """A call of a method in the process of a job's owner."""

    id: str = ""
    """Post the result under this id."""
    handler: str
    """The handler, such as `grader/sql`."""
    method: str
    """Its method. A grader has only `grade`."""
    payload: Any
    """The method's argument. For `grade`, it holds the `answer` and the grader's `args`."""
    timeout_seconds: float = 60
    """How long one try may run."""
    retries: int = 0
    """How many more times to try a call that raises or runs out of time."""
    concurrency: int = 1
    """How many of the handler's calls may run at once."""


class TrialCall(Call):
    """A call that tries a handler on one row, before the job queues."""

    line: int | None = None
    """The row's line."""
    made_up: str | None = None
    """The completion, if it is a wrong one that the plan made up. A failure then only warns."""


class Connected(BaseModel):
    """The folders through which a job's handlers are called. The worker keeps this up to date."""

    folders: dict[str, list[Path]] = {}  # by handler: its live connections' folders, newest first


_TRIAL_CALLS = TypeAdapter(list[TrialCall])


def add_trial_calls(output: Path | None, calls: list[TrialCall]) -> None:
    """Adds calls to those in a plan's output. A plan without an output tries nothing."""
    if output is None or not calls:
        return
    # A plan may read its rows more than once, so a call is kept once.
    distinct = {
        json.dumps(call.model_dump(exclude={"id"}), default=str): None
        for call in [*read_trial_calls(output), *calls]
    }
    numbered = [json.loads(call) | {"id": str(n)} for n, call in enumerate(distinct)]
    write_json(output / _TRIAL, numbered)


def read_trial_calls(output: Path) -> list[TrialCall]:
    try:
        return _TRIAL_CALLS.validate_python(json.loads((output / _TRIAL).read_bytes()))
    except FileNotFoundError:
        return []


def write_json(path: Path, value: Any) -> None:
    """Writes a file that appears whole. Readers pass over names that start with a dot."""
    partial = path.with_name(f".{secrets.token_hex(8)}")
    partial.write_text(json.dumps(value, default=str))
    partial.replace(path)


def whole_files(folder: Path) -> list[Path]:
    """Returns the files that `write_json` has finished in a folder, which may have been removed."""
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except FileNotFoundError:
        return []
