"""OpenAI's fine-tuning routes. A job that is made here is an ordinary job."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Body, Query, Request
from sqlalchemy import exists, select
from sqlalchemy.orm import selectinload

from api.http.dependencies import Caller, JobId, Notify, TheService
from api.http.paging import After, Limit, LongLimit, by_id, newest_first
from api.openai import events
from api.openai.answers import FineTuningCheckpoint, FineTuningEvent, FineTuningJob
from api.openai.refusals import OpenAiRoute
from api.openai.requests import FineTuningRequest
from api.openai.training_file import FileSummary
from api.openai.translation import in_their_terms, to_spec
from api.openai.views import checkpoint_views, job_views
from api.schemas.examples import MODEL
from api.schemas.jobs import Page
from api.views.job_filters import METADATA_FILTER, labels_in, narrowed
from core.errors import TuneryError, unsupported
from core.service import Service
from core.store import aliases, jobs, openai_names, states
from core.store.accounts import find, find_own
from core.store.database import Transaction
from core.store.tables import File, Job, JobLabel, User

router = APIRouter(prefix="/fine_tuning", tags=["OpenAI fine-tuning"], route_class=OpenAiRoute)
_EXAMPLE = {"model": MODEL, "training_file": "file-…", "suffix": "tickets"}
_THRESHOLD = (
    "pass_threshold does not change the reward, as it did not at OpenAI. For a reward of 1 or 0, "
    "use a multi grader whose calculate_output is like floor(min(score / 0.9, 1))."
)


@router.post("/jobs")
def create_fine_tuning_job(
    asked: Annotated[FineTuningRequest, Body(examples=[_EXAMPLE])],
    service: TheService,
    user: Caller,
    notify: Notify,
) -> FineTuningJob:
    """Translate the request into a job spec, and submit it. An unsupported setting is a 400."""
    named = asked.model_dump(include={"training_file", "validation_file"}, exclude_none=True)
    with service.database.read() as tx:
        aliases.resolve(tx, user, asked.model)  # refuses a wrong model before files are read
        files = {field: find(tx, user, File, file_id, field) for field, file_id in named.items()}
    summaries = {
        field: FileSummary.at(service.storage.file(file.id)) for field, file in files.items()
    }
    spec = to_spec(asked, summaries, service.settings.judge_endpoints)
    reinforcement = asked.method.reinforcement
    with service.database.write() as tx:
        try:
            job = jobs.submit(tx, user, spec)
        except TuneryError as error:
            raise in_their_terms(error) from None
        job.openai = {
            "model": asked.model,
            openai_names.KEY: openai_names.make(job, asked.model, asked.suffix),
            "grader": reinforcement and reinforcement.grader.shown(),
        }
        if reinforcement and reinforcement.grader.has_threshold:
            states.add_event(tx, job, "plan_warning", _THRESHOLD, "warn")
        [view] = job_views(tx, [job])
    notify()
    return view


@router.get("/jobs", openapi_extra={"parameters": [METADATA_FILTER]})
def list_fine_tuning_jobs(
    request: Request,
    service: TheService,
    user: Caller,
    after: After = None,
    limit: Annotated[int, Query(ge=1, le=1000, description="The most jobs to give.")] = 20,
) -> Page[FineTuningJob]:
    """All the jobs that the caller can see, however they were submitted, newest first.
    `metadata=null` gives those without labels."""
    query, unlabelled = select(Job).options(selectinload(Job.plan)), ("metadata", "null")
    parameters = request.query_params.multi_items()
    if unlabelled in parameters:
        query = query.where(~exists().where(JobLabel.job_id == Job.id))
    labels = labels_in([each for each in parameters if each != unlabelled], ["after", "limit"])
    with service.database.read() as tx:
        query = query.where(*narrowed(tx, None, labels))
        rows, has_more = newest_first(tx, user, Job, [query], after, limit)
        return Page(data=job_views(tx, rows), has_more=has_more)


@router.get("/jobs/{job_id}")
def get_fine_tuning_job(job_id: JobId, service: TheService, user: Caller) -> FineTuningJob:
    """One job, with its `auto` values resolved."""
    with service.database.read() as tx:
        return job_views(tx, [find(tx, user, Job, job_id)])[0]


@router.post("/jobs/{job_id}/cancel")
def cancel_fine_tuning_job(
    job_id: JobId, service: TheService, user: Caller, notify: Notify
) -> FineTuningJob:
    """End a job. Its checkpoints stay."""
    return _control(states.cancel, job_id, service, user, notify)


@router.post("/jobs/{job_id}/pause")
def pause_fine_tuning_job(
    job_id: JobId, service: TheService, user: Caller, notify: Notify
) -> FineTuningJob:
    """Pause a job. A running one first saves a checkpoint. Its `status` is then `queued`, and its
    `tunery_status` is `paused`."""
    return _control(states.pause, job_id, service, user, notify)


@router.post("/jobs/{job_id}/resume")
def resume_fine_tuning_job(
    job_id: JobId, service: TheService, user: Caller, notify: Notify
) -> FineTuningJob:
    """Let a paused job go on from where it was."""
    return _control(states.resume, job_id, service, user, notify)


def _control(
    change: Callable[[Transaction, Job], None],
    job_id: str,
    service: Service,
    user: User,
    notify: Callable[[], None],
) -> FineTuningJob:
    with service.database.write() as tx:
        job = find_own(tx, user, Job, job_id)
        change(tx, job)
        [view] = job_views(tx, [job])
    notify()
    return view


@router.get("/jobs/{job_id}/events")
def list_fine_tuning_events(
    job_id: JobId,
    service: TheService,
    user: Caller,
    after: After = None,
    limit: LongLimit = 20,
) -> Page[FineTuningEvent]:
    """List a job's events and the metrics of each step, newest first."""
    with service.database.read() as tx:
        return events.page(tx, find(tx, user, Job, job_id), after, limit)


@router.get("/jobs/{job_id}/checkpoints")
def list_fine_tuning_checkpoints(
    job_id: JobId, service: TheService, user: Caller, after: After = None, limit: Limit = 10
) -> Page[FineTuningCheckpoint]:
    """List the latest checkpoint and those of the last three epochs, newest first."""
    with service.database.read() as tx:
        return by_id(checkpoint_views(tx, find(tx, user, Job, job_id)), after, limit)


@router.api_route(
    "/checkpoints/{_:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
)
def refuse_permissions() -> None:
    raise unsupported(
        "permissions",
        "Checkpoint permissions cannot be honoured: there are no projects here. Share the job "
        'with the team, by PATCH /v1/jobs/{id} with {"shared": true}.',
    )
