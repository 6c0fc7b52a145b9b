"""Looking at jobs, and controlling them."""

import sys
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunery.commands import base, following, output, prediction_views, tables, views
from tunery.commands.base import JobId, JobIds, UsageError
from tunery.commands.wording import as_commands
from tunery.errors import APIError

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.types import Job


def jobs(
    status: Annotated[list[str] | None, typer.Option(help="Only this status. Repeatable.")] = None,
    owner: Annotated[str | None, typer.Option(help="Only this user's.")] = None,
    name: Annotated[str | None, typer.Option(help="Only those with this name.")] = None,
    sweep: Annotated[str | None, typer.Option(metavar="SWEEP", help="Only this sweep's.")] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Only with this metadata.")
    ] = None,
    limit: Annotated[int, typer.Option(min=0, help="The most to list; 0 for all.")] = 20,
) -> None:
    """List jobs, newest first."""
    if any("=" not in each for each in label or []):
        raise UsageError("--label takes KEY=VALUE.")
    labels = dict(each.split("=", 1) for each in label or []) | ({"sweep": sweep} if sweep else {})
    listed = base.connect().jobs(status=status or (), owner=owner, name=name, metadata=labels)
    found = list(islice(listed, limit or None))
    has_more = next(listed, None) is not None
    output.emit_list(found, has_more)
    header = ["ID", "NAME", "OWNER", "STATUS", "STEP", "SUBMITTED", "MODEL"]
    tables.table(header, map(_row, found), spare=["MODEL", "OWNER", "SUBMITTED"])
    if has_more and not output.is_json:
        output.remark("There are more: --limit 0 lists all.")


def _row(job: "Job") -> list[Any]:
    state = [output.coloured(job.status), views.steps_of(job)]
    return [job.id, job.name, job.owner, *state, output.when(job.created_at), job.spec["model"]]


def show(job: JobId) -> None:
    """Show a job, and its artifacts."""
    client = base.connect()
    found = client.job(job)
    artifacts, checkpoints = client.artifacts(found), client.checkpoints(found)
    aliases = list(client.aliases(found))
    parts = {"artifacts": artifacts, "checkpoints": checkpoints, "aliases": aliases}
    output.emit(found.model_dump() | parts)
    views.show_job(client, found)
    if aliases or found.resolved_aliases:
        output.say()
    for used in found.resolved_aliases:
        output.say(f"Its {used.param} was given as {used.alias} (version {used.version}).")
    for alias in aliases:
        target = "its result" if alias.step is None else f"its step {alias.step}"
        output.say(f"The alias {alias.name} points at {target}.")
    if artifacts:
        ids = {checkpoint.name: checkpoint.id for checkpoint in checkpoints}
        output.say()
        tables.table(
            ["ARTIFACT", "SIZE", "ID", "ON THE BOX"],
            ([a.name, output.size(a.bytes), ids.get(a.name), a.path] for a in artifacts),
        )


def report(
    ids: JobIds,
    answers: Annotated[int, typer.Option(min=0, help="How many answers to show.")] = 3,
) -> None:
    """Show whether a job helped, or compare several."""
    client = base.connect()
    if base.is_one_job(ids):
        output.emit(found := client.report(ids[0]))
        if (job := client.job(ids[0])).plan and job.plan.prediction:
            prediction_views.show_predictions(client, job, found, wrong_rows=answers)
        else:
            views.show_report(found, answers)
    elif len(ids) == 1 and base.is_run_by_service(ids[0]):
        from tunery.commands.tuning import show_sweep

        output.emit(sweep := client.sweep(ids[0]))
        show_sweep(client, sweep)
    else:
        group = base.find_jobs(client, ids)
        reports = {job.id: client.report(job) for job in group if job.status == "succeeded"}
        following.show_group(client, group, reports)


def pause(ids: JobIds) -> None:
    """Pause jobs. A running job first saves a checkpoint."""
    _control(ids, lambda client, job: client.pause(job), lambda job: not job.has_ended)


def resume(ids: JobIds) -> None:
    """Resume paused jobs."""
    _control(ids, lambda client, job: client.resume(job), lambda job: not job.has_ended)


def cancel(ids: JobIds) -> None:
    """Cancel jobs. Their checkpoints stay."""
    for sweep_id in filter(base.is_run_by_service, ids):
        if (client := base.connect()).sweep(sweep_id).status == "running":
            client.cancel_sweep(sweep_id)
    _control(ids, lambda client, job: client.cancel(job), lambda job: not job.has_ended)


def retry(
    ids: JobIds,
    time_limit: Annotated[
        int | None, typer.Option(min=1, metavar="SECONDS", help="A new limit on the device time.")
    ] = None,
) -> None:
    """Queue failed or cancelled jobs again."""

    def has_stopped(job: "Job") -> bool:
        return job.status in ("failed", "cancelled")

    def retried(client: "Client", job: "Job") -> "Job":
        if time_limit and has_stopped(job):
            client.change(job, time_limit_seconds=time_limit)
        return client.retry(job)

    _control(ids, retried, has_stopped)


def delete(
    ids: JobIds, yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False
) -> None:
    """Delete ended jobs, with their weights.

    On a terminal, it asks first."""
    client = base.connect()
    found = base.find_jobs(client, ids)
    if not yes and sys.stdin.isatty():
        stored = output.size(sum(job.stored_bytes for job in found))
        what = found[0].id if len(found) == 1 else f"{len(found)} jobs"
        typer.confirm(f"Delete {what}, with {stored} of weights and tokens?", abort=True, err=True)

    def deleted(job: "Job") -> dict[str, Any]:
        client.delete(job)
        output.say(f"Deleted {job.id}.")
        return {"id": job.id, "object": "job", "deleted": True}

    # Newest first, because a job cannot be deleted while another starts from it.
    _each(ids, sorted(found, key=lambda job: job.created_at)[::-1], deleted)


def _control(
    ids: list[str], act: "Callable[[Client, Job], Job]", applies: "Callable[[Job], bool]"
) -> None:
    """Applies an action to jobs. It skips a sweep's jobs for which `applies` is false."""
    client = base.connect()

    def changed(job: "Job") -> "Job":
        is_of_sweep = job.metadata.get("sweep") in ids and job.id not in ids
        job = act(client, job) if applies(job) or not is_of_sweep else job
        output.say(f"{job.id} is {views.state_of(job) if job.stopping else job.status}.")
        return job

    _each(ids, base.find_jobs(client, ids), changed)


def _each(ids: list[str], found: "list[Job]", act: "Callable[[Job], Any]") -> None:
    """Applies an action to every job, and only then raises for any that the service refused."""
    results, refusals = [], {}
    for job in found:
        try:
            results.append(act(job))
        except APIError as error:
            refusals[job.id] = error
    if not base.is_one_job(ids):
        output.emit_list(results)
    elif results:
        output.emit(results[0])
    for first in refusals.values():
        first.message = "\n".join(
            f"{job_id}: {as_commands(error.message, job_id)}" for job_id, error in refusals.items()
        )
        raise first
