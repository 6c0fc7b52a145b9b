"""Queries on which jobs and plans need an earlier job, in any role that a spec gives a model."""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Select, exists, select
from sqlalchemy.orm import aliased

from core.store.database import Transaction
from core.store.tables import Alias, Dependency, Job, PlanRequest

Basis = frozenset[tuple[str, int | None]]


def unfinished(tx: Transaction, plan: PlanRequest) -> Basis:
    """Returns the jobs that `plan` waits for, each with the attempt that made its own plan."""
    rows = tx.execute(
        select(Job.id, PlanRequest.prepared_attempt)
        .join(Dependency, Dependency.needed_id == Job.id)
        .join(PlanRequest, PlanRequest.job_id == Job.id)
        .where(Dependency.plan_id == plan.id, _is_awaited())
    )
    return frozenset((job_id, attempt) for job_id, attempt in rows)


def can_be_planned() -> ColumnElement[bool]:
    """Returns the SQL condition that every job which a plan request waits for has its own plan."""
    theirs = aliased(PlanRequest)
    return ~exists().where(
        Dependency.plan_id == PlanRequest.id,
        Dependency.needed_id == Job.id,
        theirs.job_id == Job.id,
        theirs.prepared_attempt.is_(None),
        _is_awaited(),
    )


def waiting_for(tx: Transaction, job: Job) -> list[PlanRequest]:
    """Returns the plans that use the job's result and are not yet final."""
    named = _plans_naming(job.id).where(Dependency.checkpoint_id.is_(None))
    return list(tx.scalars(select(PlanRequest).where(PlanRequest.id.in_(named), is_unsettled())))


def is_unsettled() -> ColumnElement[bool]:
    """Returns the SQL condition that a worker has yet to make a request's final plan."""
    return PlanRequest.status.in_(("pending", "running")) | PlanRequest.is_provisional


def needed_checkpoints(tx: Transaction, job_id: str) -> set[str | None]:
    """Returns the ids of the job's checkpoints that other jobs or aliases need.

    None stands for its result.
    """
    by_jobs = select(Dependency.checkpoint_id).where(Dependency.needed_id == job_id)
    return set(tx.scalars(by_jobs.union(select(Alias.checkpoint_id).where(Alias.job_id == job_id))))


def of_jobs(tx: Transaction, job_ids: Collection[str]) -> dict[str, list[Dependency]]:
    """Returns what each of these jobs depends on."""
    found: dict[str, list[Dependency]] = {job_id: [] for job_id in job_ids}
    rows = select(PlanRequest.job_id, Dependency).join(Dependency).order_by(Dependency.param)
    for job_id, dependency in tx.execute(rows.where(PlanRequest.job_id.in_(job_ids))):
        found[str(job_id)].append(dependency)
    return found


def _plans_naming(job_id: str) -> Select[str]:
    return select(Dependency.plan_id).where(Dependency.needed_id == job_id)


def _is_awaited() -> ColumnElement[bool]:
    return Dependency.checkpoint_id.is_(None) & (Job.status != "succeeded")
