"""What a job records of the code that grades it: which handlers it waits for, and their hashes.

`Job.client_handlers` has an entry for each handler that runs in the owner's own process:

is_tried    it has passed its trial on a few rows, without which the job does not queue
is_needed   the job must not start without it. One that only the report calls is needed once
            training has ended, so the owner's laptop may sleep until then
"""

import shlex
from collections.abc import Collection

from sqlalchemy import select

from core.spec.client_handlers import client_handlers
from core.spec.job import JobSpec
from core.store.database import Transaction
from core.store.tables import ClientConnection, Job, Json

Serving = dict[tuple[str, str], list[str]]


def first_entries(spec: JobSpec, submitted: Json) -> Json | None:
    """Returns `Job.client_handlers` for a new job."""
    named = client_handlers(submitted)
    if not named:
        return None
    grades_early = not spec.trains or spec.best_needs_completions
    return {
        name: {"is_tried": False, "is_needed": grades_early or not param.startswith("evaluation.")}
        for name, param in named.items()
    }


def set_entries(job: Job, names: Collection[str], **changes: bool) -> None:
    job.client_handlers = {
        name: entry | changes if name in names else entry
        for name, entry in (job.client_handlers or {}).items()
    }


def untried(entries: Json | None) -> list[str]:
    return [name for name, entry in (entries or {}).items() if not entry["is_tried"]]


def serving(tx: Transaction) -> Serving:
    """Returns the ids of the live connections for each job and handler, newest first."""
    live = select(ClientConnection).where(ClientConnection.alive_until > tx.now)
    found: Serving = {}
    for connection in tx.scalars(live.order_by(ClientConnection.number.desc())):
        for job_id in connection.job_ids:
            for name in connection.handlers:
                found.setdefault((job_id, name), []).append(connection.id)
    return found


def missing(job_id: str, entries: Json | None, live: Serving) -> list[str]:
    """Returns the handlers that a job needs now, and that no process serves."""
    needed = [name for name, entry in (entries or {}).items() if entry["is_needed"]]
    return [name for name in needed if (job_id, name) not in live]


def how_to_serve(job_id: str, names: list[str]) -> str:
    """Returns the command that serves these handlers."""
    parts = (name.partition("/") for name in names)
    flags = (f"--{kind} {shlex.quote(f'{own}=FILE')}" for kind, _, own in parts)
    return f"`tunery watch {job_id} {' '.join(flags)}`"
