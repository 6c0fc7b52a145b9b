"""Jobs."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Body, Depends, Header, Query, Request
from sqlalchemy import select

from api.http.dependencies import Caller, JobId, NamedJob, Notify, TheQueue, TheService
from api.http.job_names import look_up_in
from api.http.paging import After, Limit, newest_first
from api.schemas.examples import SpecBody
from api.schemas.jobs import Deleted, JobChange, JobView, Page
from api.views.job_filters import METADATA_FILTER, Search, labels_in, narrowed
from api.views.jobs import job_views
from core.errors import TuneryError
from core.spec.evaluation import Reevaluation
from core.spec.report import Report
from core.spec.stored import from_stored
from core.store import aliases, jobs, states
from core.store.accounts import find, find_own
from core.store.database import Transaction
from core.store.tables import Job, JobStatus, User

router = APIRouter(prefix="/jobs", tags=["Jobs"])
_FILTERS = ["after", "limit", "status", "owner", "name", "search"]


IdempotencyKey = Annotated[
    str | None,
    Header(
        min_length=1,
        max_length=255,
        description="Send the same key with the same spec again, and get the first job back.",
    ),
]


@router.post("")
def submit_job(
    spec: SpecBody,
    service: TheService,
    user: Caller,
    queue_view: TheQueue,
    notify: Notify,
    idempotency_key: IdempotencyKey = None,
) -> JobView:
    """Submit a job. The response comes at once. A worker then plans the job against the model and
    all of the data, and it either joins the queue or fails with the cause."""
    with service.database.write() as tx:
        views = job_views(tx, user, [jobs.submit(tx, user, spec, idempotency_key)])
    notify()
    return queue_view.with_positions(views)[0]


@router.get("", openapi_extra={"parameters": [METADATA_FILTER]})
def list_jobs(
    request: Request,
    service: TheService,
    user: Caller,
    queue_view: TheQueue,
    after: After = None,
    limit: Limit = 20,
    status: Annotated[list[JobStatus] | None, Query(description="Only these statuses.")] = None,
    owner: Annotated[str | None, Query(description="Only this user's jobs, by name.")] = None,
    name: Annotated[str | None, Query(description="Only jobs with exactly this name.")] = None,
    search: Search = None,
) -> Page[JobView]:
    """List the caller's own and the team's shared jobs, newest first."""
    labels = labels_in(request.query_params.multi_items(), _FILTERS)
    query = select(Job)
    if owner is not None:
        query = query.where(Job.owner_id == select(User.id).filter_by(name=owner).scalar_subquery())
    with service.database.read() as tx:
        query = query.where(*narrowed(tx, name, labels, search))
        queries = [query.where(Job.status == each) for each in set(status)] if status else [query]
        rows, has_more = newest_first(tx, user, Job, queries, after, limit)
        views = job_views(tx, user, rows)
    return Page(data=queue_view.with_positions(views), has_more=has_more)


@router.get("/{job_id}")
def get_job(job_id: JobId, service: TheService, user: Caller, queue_view: TheQueue) -> JobView:
    """Get one job, with its status, progress, position in the queue and plan."""
    with service.database.read() as tx:
        views = job_views(tx, user, [find(tx, user, Job, job_id)])
    return queue_view.with_positions(views)[0]


Change = Callable[[Transaction, Job], None]


async def _control(
    job_id: JobId, service: TheService, user: Caller, queue_view: TheQueue, notify: Notify
) -> Callable[[Change], JobView]:
    def control(change: Change) -> JobView:
        with service.database.write() as tx:
            job = find_own(tx, user, Job, job_id)
            change(tx, job)
            views = job_views(tx, user, [job])
        notify()
        return queue_view.with_positions(views)[0]

    return control


Control = Annotated[Callable[[Change], JobView], Depends(_control)]


@router.patch("/{job_id}")
def change_job(change: JobChange, control: Control) -> JobView:
    """Rename a job, change its priority or time limit, or share it with the team."""
    return control(lambda tx, job: jobs.change(tx, job, change.model_dump(exclude_unset=True)))


@router.post("/{job_id}/cancel")
def cancel_job(control: Control) -> JobView:
    """End a job in any state, and free its devices. Its checkpoints stay."""
    return control(states.cancel)


@router.post("/{job_id}/pause")
def pause_job(control: Control) -> JobView:
    """Pause a job that has not ended. A running job first saves a checkpoint; until then it is
    `running`, with `stopping` set."""
    return control(states.pause)


@router.post("/{job_id}/resume")
def resume_job(control: Control) -> JobView:
    """Let a paused job go on from where it was."""
    return control(states.resume)


@router.post("/{job_id}/retry")
def retry_job(control: Control) -> JobView:
    """Queue a failed or cancelled job again. It goes on from its last checkpoint."""
    return control(jobs.retry)


@router.delete("/{job_id}")
def delete_job(job_id: JobId, service: TheService, user: Caller) -> Deleted:
    """Delete a job that has ended, with its checkpoints and artifacts. This is refused while
    an alias points at it, or another job starts from it or uses it as a grader."""
    with service.database.write() as tx:
        jobs.delete_job(tx, service.storage, find_own(tx, user, Job, job_id))
    return Deleted(id=job_id, object="job")


@router.get("/{job_id}/report")
def get_report(named: NamedJob, service: TheService, user: Caller) -> Report:
    """Get a job's report: the verdict, each held-out figure before and after with its interval,
    completions side by side, and the check of each export."""
    named.refuse_checkpoint("the report", "Evaluate the alias to get one of its own")
    with service.database.read() as tx:
        job = find(tx, user, Job, named.job_id)
    if job.report is None:
        message = f"A job has a report once it has succeeded. This one's status is {job.status}."
        raise TuneryError(message, code="not_found")
    return from_stored(Report, job.report)


@router.post("/{job_id}/evaluate")
def evaluate_job(
    named: NamedJob,
    service: TheService,
    user: Caller,
    queue_view: TheQueue,
    notify: Notify,
    changes: Annotated[Reevaluation | None, Body(examples=[{}])] = None,
    idempotency_key: IdempotencyKey = None,
) -> JobView:
    """Run a job's evaluation again, on the same held-out rows and against the same starting model.
    The response is a new job, which gets its own report."""
    changes = changes or Reevaluation()
    alias = None if changes.checkpoint else named.alias
    with service.database.write() as tx:
        if named.alias:  # It may have moved, and the version that is recorded must be the one used.
            named = look_up_in(tx, user, named.alias)
        checkpoint = changes.checkpoint or named.checkpoint_id
        changes = changes.model_copy(update={"checkpoint": checkpoint})
        job = find(tx, user, Job, named.job_id)
        again = jobs.evaluate_again(tx, user, job, changes, idempotency_key)
        if alias and not again.resolved_aliases:
            aliases.record(tx, again, {"model": alias})
        views = job_views(tx, user, [again])
    notify()
    return queue_view.with_positions(views)[0]
