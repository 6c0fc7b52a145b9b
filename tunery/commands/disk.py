"""The commands du and prune."""

from enum import StrEnum
from typing import Annotated

import typer

from tunery.commands import base, output
from tunery.commands.output import emit, say, size, when
from tunery.commands.tables import table

OnlyUser = Annotated[str | None, typer.Option(help="For an admin, only this user's.")]


class Kind(StrEnum):
    checkpoints = "checkpoints"
    leftovers = "leftovers"
    cache = "cache"
    orphans = "orphans"


def du(
    user: OnlyUser = None,
    limit: Annotated[int, typer.Option(min=0, help="How many of the largest jobs to show.")] = 20,
) -> None:
    """Show what uses the disk, by user and by job.

    It includes the model cache. Only an admin sees more than their own."""
    with output.busy("Measuring"):
        usage = base.connect().disk_usage(user=user, limit=limit)
    emit(usage)
    users = (
        [u.name, *map(size, (u.bytes, u.jobs_bytes, u.files_bytes, u.plans_bytes))]
        for u in usage.users
    )
    table(["USER", "TOTAL", "JOBS", "UPLOADS", "PLANS"], users)
    if usage.jobs:
        say()
        jobs = (
            [
                *(job.id, job.name, job.owner, job.status),
                *map(size, (job.bytes, job.artifacts_bytes, job.checkpoints_bytes)),
            ]
            for job in usage.jobs
        )
        header = ["JOB", "NAME", "OWNER", "STATUS", "TOTAL", "ARTIFACTS", "CHECKPOINTS"]
        table(header, jobs, spare=["STATUS", "NAME", "ARTIFACTS"])
    if unlisted := usage.job_count - len(usage.jobs):
        say(f"Smaller jobs that are not shown: {unlisted}. Raise --limit to see them.")
    if usage.cache:
        say()
        cached = (
            [r.name, r.type, size(r.bytes), when(r.last_used_at), ", ".join(r.users) or None]
            for r in usage.cache
        )
        table(["MODEL CACHE", "TYPE", "SIZE", "LAST USED", "USERS"], cached, spare=["TYPE"])
    other = f" and {size(usage.other_bytes)} in the database and other files"
    say()
    say(
        f"{size(usage.bytes)} in all, with {size(usage.cache_bytes)} in the model cache",
        other if usage.other_bytes else "",
        f". {size(usage.free_bytes)} is free.",
    )


def prune(
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    older_than_days: Annotated[
        float, typer.Option(min=0, max=100_000, help="Keep whatever is more recent.")
    ] = 7,
    only: Annotated[list[Kind] | None, typer.Option(help="Only this kind; repeatable.")] = None,
    user: OnlyUser = None,
) -> None:
    """Free the disk of old checkpoints and unused models.

    Exports and uploads stay, as does whatever a job, an alias or chat needs. An admin prunes for
    everyone, and only an admin prunes the model cache."""
    with output.busy("Pruning"):
        result = base.connect().prune(
            dry_run=dry_run, older_than_days=older_than_days, kinds=only or None, user=user
        )
    emit(result)
    if result.removed:
        rows = ([item.kind, size(item.bytes), item.description, item.id] for item in result.removed)
        table(["WOULD REMOVE" if dry_run else "REMOVED", "SIZE", "WHAT", "ID"], rows)
        say()
    if result.kept:
        rows = ([k.kind, str(k.count), size(k.bytes), k.reason] for k in result.kept)
        table(["KEPT", "COUNT", "SIZE", "WHY"], rows)
        say()
    for warning in result.warnings:
        output.remark(warning)
    if not result.removed:
        say("There is nothing to prune. Lower --older-than-days, or delete jobs or files.")
    elif dry_run:
        say(f"This would free {size(result.bytes)}. Run it without --dry-run to do so.")
    else:
        say(f"Freed {size(result.bytes)}.")
