"""Jobs as the API shows them. `QueueView.with_positions` adds their place in the queue."""

import json
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from sqlalchemy import Text, bindparam, cast, exists, select

from api.http.errors import error_fixes, error_type
from api.schemas.jobs import Error, JobView, Lineage, PlanWithFixes, TrackerView
from api.views.lineage import lineages
from api.views.visibility import IS_VISIBLE, as_caller
from core.protocol.trackers import Position
from core.spec.job import JobSpec
from core.spec.stored import from_stored
from core.store import feeds
from core.store.database import Transaction
from core.store.jobs import PRIORITIES
from core.store.tables import Attempt, Dependency, Feed, Job, Json, PlanRequest, User

PRIORITY_NAMES = {number: name for name, number in PRIORITIES.items()}
_UNSHOWN = ("report", "pace", "openai")
_HAS_LINEAGE = exists().where(Dependency.plan_id == PlanRequest.id) | exists().where(
    Dependency.needed_id == Job.id
)
_ROWS = (
    select(
        *(column for column in Job.__table__.c if column.name not in _UNSHOWN),
        User.name.label("owner_name"),
        cast(PlanRequest.result, Text).label("plan_json"),
        Attempt.started_at.label("attempt_started_at"),
        _HAS_LINEAGE.label("has_lineage"),
    )
    .select_from(Job)
    .join(User, User.id == Job.owner_id)
    .join(PlanRequest, PlanRequest.job_id == Job.id)
    .outerjoin(Attempt, (Attempt.job_id == Job.id) & (Attempt.number == Job.attempt))
)
_ONE_ROW = _ROWS.where(Job.id == bindparam("job_id"), IS_VISIBLE)
_NO_LINEAGE = Lineage(ancestors=[], dependencies=[], children=[])


def job_views(tx: Transaction, user: User, jobs: Sequence[Job]) -> list[JobView]:
    tx.flush()
    rows = tx.connection().execute(_ROWS.where(Job.id.in_([job.id for job in jobs]))).all()
    views = {view.id: view for view in _views(tx, user, rows)}
    return [views[job.id] for job in jobs if job.id in views]  # one may just have been deleted


def job_view(tx: Transaction, user: User, job_id: str) -> JobView | None:
    """Returns a job's view, or None if the user can see no such job."""
    rows = tx.connection().execute(_ONE_ROW, as_caller(user, job_id=job_id)).all()
    return _views(tx, user, rows)[0] if rows else None


def _views(tx: Transaction, user: User, rows: Sequence[Any]) -> list[JobView]:
    chained = [row.id for row in rows if row.has_lineage]
    lineage = lineages(tx, user, chained) if chained else {}
    return [_view(tx, row, lineage.get(row.id, _NO_LINEAGE)) for row in rows]


@lru_cache(maxsize=256)
def _plan(stored: str) -> PlanWithFixes:
    """Parses a stored plan. The result is cached and shared between views, so do not change it.

    Plans are most of a job's size, and seldom change.
    """
    return from_stored(PlanWithFixes, json.loads(stored))


def _view(tx: Transaction, job: Any, lineage: Lineage) -> JobView:
    plan = _plan(job.plan_json) if job.plan_json else None
    spec = plan.spec if plan else from_stored(JobSpec, job.spec)
    changeable = {
        "priority": PRIORITY_NAMES[job.priority],
        "time_limit_seconds": job.time_limit_seconds,
    }
    resources = spec.resources.model_copy(update=changeable)
    seconds = job.seconds_used
    if job.status == "running" and job.attempt_started_at:
        seconds += max(tx.now - job.attempt_started_at, 0)
    fields: dict[str, Any] = {
        "id": job.id,
        "name": job.name,
        "metadata": job.spec.get("metadata", {}),
        "owner": job.owner_name,
        "shared": job.shared,
        "status": job.status,
        "stopping": job.stop_reason,
        "queue": None,
        "progress": job.progress,
        "error": job.error and error_view(job.error),
        "spec": spec.model_copy(update={"name": job.name, "resources": resources}),
        "submitted_spec": job.spec,
        "resolved_aliases": job.resolved_aliases or [],
        "plan": plan,
        "lineage": lineage,
        "trackers": [tracker_view(feed) for feed in feeds.of_job(tx, job)],
        "code_hashes": job.code_hashes or {},
        "attempts": job.attempt,
        "device_seconds": seconds * (job.needs or {}).get("count", 1),
        "stored_bytes": job.stored_bytes,
        "created_at": int(job.created_at),
        "started_at": job.started_at and int(job.started_at),
        "finished_at": job.finished_at and int(job.finished_at),
    }
    return from_stored(JobView, fields)


def error_view(stored: Json) -> Error:
    added = {"type": error_type(stored["code"]), "fixes": error_fixes(stored)}
    return from_stored(Error, stored | added)


def tracker_view(feed: Feed) -> TrackerView:
    busy, idle = ("retrying", "failed") if feed.error else ("sending", "up_to_date")
    status = idle if feed.due_at is None else busy
    shown = {name: getattr(feed, name) for name in ("type", "url", "path", "error")}
    step = from_stored(Position, feed.position).training
    return from_stored(TrackerView, shown | {"status": status, "step": step})
