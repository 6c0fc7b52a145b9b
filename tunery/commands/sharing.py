"""The commands share and rename."""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunery.commands import base, output
from tunery.commands.base import JobId, UsageError
from tunery.local_paths import is_file_id

if TYPE_CHECKING:
    from tunery.client import Client


def share(
    ids: Annotated[
        list[str], typer.Argument(metavar="JOB|FILE", help="Jobs, aliases, sweeps or uploads.")
    ],
    off: Annotated[bool, typer.Option("--off", help="Make them private again.")] = False,
) -> None:
    """Share jobs or files with the team.

    The team can then read a job, chat with it, download it and use its aliases. Its plan shows the
    first rows of its data."""
    from tunery.transport import route

    client = base.connect()
    file_ids = [each for each in ids if re.fullmatch(r"file-[0-9a-f]+", each)]
    files = [client.file(each) for each in file_ids]
    jobs = base.find_jobs(client, [each for each in ids if each not in file_ids])
    results: list[Any] = []
    for kind, row_id in [*(("files", f.id) for f in files), *(("jobs", j.id) for j in jobs)]:
        results.append(client.request("PATCH", route(kind, row_id), json={"shared": not off}))
        output.say(f"{row_id} is {'private' if off else 'shared with the team'}.")
    if base.is_one_job(ids):
        output.emit(results[0])
    else:
        output.emit_list(results)
    if not off and (private := _private_uploads(client, [job.spec for job in jobs])):
        output.remark(
            f"To let others rerun it, share its data too: tunery share {' '.join(private)}"
        )


def _private_uploads(client: "Client", specs: list[dict[str, Any]]) -> list[str]:
    named = {file_id for spec in specs for file_id in _uploads_in(spec.get("data"))}
    files = client.files() if named else []
    return [file.id for file in files if file.id in named and not file.shared]


def _uploads_in(data: Any) -> list[str]:
    """Returns the ids of the uploads in a spec's `data`, those in lists of sources included."""
    if isinstance(data, str):
        return [data] if is_file_id(data) else []
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, list) else []
    return [file_id for part in parts for file_id in _uploads_in(part)]


def rename(
    job: JobId,
    name: Annotated[str, typer.Argument(metavar="NAME", help="The new name, or '' for none.")],
) -> None:
    """Change a job's name.

    A name is for people, and need not be unique. For one that stands for the job, set an alias."""
    if base.is_sweep_id(job):
        raise UsageError("A sweep has no name. Give one of its jobs.")
    output.emit(renamed := base.connect().change(job, name=name or None))
    output.say(f"{renamed.id} is now named {name}." if name else f"{renamed.id} has no name now.")
