"""Jobs."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from sqlalchemy import select
from sqlalchemy.orm import selectinload

from api.dependencies import Caller, JobId, Notify, TheService
from api.errors import error_type
from api.examples import SpecBody
from api.lineage import lineages
from api.paging import After, Limit, newest_first
from api.schemas import Deleted, JobView, Lineage, Page
from core.errors import TuneryError, did_you_mean
from core.spec.report import Report
from core.store import jobs, states
from core.store.accounts import find, visible_to
from core.store.database import Transaction
from core.store.tables import Job, JobLabel, JobStatus, User

router = APIRouter(prefix="/jobs", tags=["Jobs"])
_FILTERS = ["after", "limit", "status", "owner", "name"]
_METADATA_FILTER = {
    "name": "metadata",
    "in": "query",
    "style": "deepObject",
    "explode": True,
    "description": "Only jobs with all of these labels: `metadata[project]=triage`.",
    "schema": {"type": "object", "additionalProperties": {"type": "string"}},
    "example": {},
}


@router.post("")
def submit_job(spec: SpecBody, service: TheService, user: Caller, notify: Notify) -> JobView:
    """Store a job and answer at once. A worker then plans it against the model and all of the
    data; it fails with the cause, or queues."""
    with service.database.write() as tx:
        view = _view_one(tx, user, jobs.submit(tx, user, spec))
    notify()
    return view


@router.get("", openapi_extra={"parameters": [_METADATA_FILTER]})
def list_jobs(
    request: Request,
    service: TheService,
    user: Caller,
    after: After = None,
    limit: Limit = 20,
    status: Annotated[list[JobStatus] | None, Query(description="Only these statuses.")] = None,
    owner: Annotated[str | None, Query(description="Only this user's jobs, by name.")] = None,
    name: Annotated[str | None, Query(description="Only jobs with exactly this name.")] = None,
) -> Page[JobView]:
    """Newest first."""
    query = select(Job).where(visible_to(user, Job)).options(selectinload(Job.plan))
    if status:
        query = query.where(Job.status.in_(status))
    if owner is not None:
        query = query.where(Job.owner_id.in_(select(User.id).where(User.name == owner)))
    if name is not None:
        query = query.where(Job.name == name)
    for key, value in _labels(request).items():
        labelled = select(JobLabel.job_id).where(JobLabel.key == key, JobLabel.value == value)
        query = query.where(Job.id.in_(labelled))
    with service.database.read() as tx:
        rows = tx.scalars(newest_first(tx, query, Job, after).limit(limit + 1)).all()
        return Page(data=_views(tx, user, rows[:limit]), has_more=len(rows) > limit)


def _labels(request: Request) -> dict[str, str]:
    """A misspelt filter is refused: ignored, it would list every job."""
    labels = {}
    for parameter, value in request.query_params.multi_items():
        if label := re.fullmatch(r"metadata\[(.+)\]", parameter, re.DOTALL):
            labels[label[1]] = value
        elif parameter not in _FILTERS:
            raise TuneryError(
                f"Unknown filter.{did_you_mean(parameter, _FILTERS)} A label goes as "
                "metadata[key]=value.",
                code="unknown_field",
                param=parameter[:200],
            )
    return labels


@router.get("/{job_id}")
def get_job(job_id: JobId, service: TheService, user: Caller) -> JobView:
    """One job, with its status, progress and plan."""
    with service.database.read() as tx:
        return _view_one(tx, user, find(tx, user, Job, job_id))


@router.post("/{job_id}/cancel")
def cancel_job(job_id: JobId, service: TheService, user: Caller) -> JobView:
    """End a job in any state, and free its device. Its checkpoints stay."""
    with service.database.write() as tx:
        job = find(tx, user, Job, job_id)
        states.cancel(tx, job)
        return _view_one(tx, user, job)


@router.delete("/{job_id}")
def delete_job(job_id: JobId, service: TheService, user: Caller) -> Deleted:
    """Delete a job that has ended, with its checkpoints and artifacts. Refused while another job
    starts from it or grades by it."""
    with service.database.write() as tx:
        jobs.delete_job(tx, service.storage, find(tx, user, Job, job_id))
    return Deleted(id=job_id, object="job")


@router.get("/{job_id}/report")
def get_report(job_id: JobId, service: TheService, user: Caller) -> Report:
    """Held-out loss before and after, the verdict, and the check of each export."""
    with service.database.read() as tx:
        job = find(tx, user, Job, job_id)
    if job.report is None:
        message = f"A job has a report once it has succeeded. This one's status is {job.status}."
        raise TuneryError(message, code="not_found")
    return Report.model_validate(job.report)


def _view_one(tx: Transaction, user: User, job: Job) -> JobView:
    return _views(tx, user, [job])[0]


def _views(tx: Transaction, user: User, rows: Sequence[Job]) -> list[JobView]:
    lineage = lineages(tx, user, [job.id for job in rows])
    return [_view(job, lineage[job.id]) for job in rows]


def _view(job: Job, lineage: Lineage) -> JobView:
    plan = job.plan.result
    fields: dict[str, Any] = {
        "id": job.id,
        "name": job.name,
        "metadata": job.spec.get("metadata", {}),
        "owner": job.owner.name,
        "status": job.status,
        "progress": job.progress,
        "error": job.error and job.error | {"type": error_type(job.error["code"])},
        "spec": plan["spec"] if plan else job.spec,
        "plan": plan,
        "lineage": lineage,
        "attempts": job.attempt,
        "created_at": int(job.created_at),
        "started_at": job.started_at and int(job.started_at),
        "finished_at": job.finished_at and int(job.finished_at),
    }
    return JobView.model_validate(fields)
