"""What happened to a job: events, metrics, samples and the log."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Header, Query, Request
from fastapi.responses import PlainTextResponse, StreamingResponse
from fastapi.sse import EventSourceResponse, format_sse_event
from sqlalchemy import select, tuple_
from starlette.concurrency import run_in_threadpool

from api.http import downloads
from api.http.dependencies import Caller, JobId, TheService
from api.http.paging import Limit, LongLimit, page
from api.schemas.jobs import EventView, MetricView, Page, SampleView
from api.views.curves import Curves, read_curves
from api.views.history import DEFAULT_EVENTS, DEFAULT_METRICS, events_page, metrics_page
from api.views.visibility import visible_status
from core.service import Service
from core.spec.stored import from_stored
from core.store.accounts import find, user_of
from core.store.states import ENDED
from core.store.tables import Job, Sample

router = APIRouter(prefix="/jobs/{job_id}", tags=["History"])
AfterStep = Annotated[int, Query(ge=0, le=2**31, description="Only steps after this one.")]
POLL_SECONDS = 0.25
RECHECK_SECONDS = 3
KEEP_ALIVE_SECONDS = 15
_EVENT_ID = r"^evt-[0-9]{1,18}$"
_SAMPLE_ID = r"^sample-[0-9]{1,10}-[0-9]{1,10}$"
_SENT_EVENT = {
    "type": "object",
    "properties": {
        "id": {"type": "string"},
        "data": {
            "type": "string",
            "contentMediaType": "application/json",
            "contentSchema": {"$ref": "#/components/schemas/EventView"},
        },
    },
}


@router.get(
    "/events",
    response_model=Page[EventView],
    responses={200: {"content": {"text/event-stream": {"schema": _SENT_EVENT}}}},
)
def list_events(
    job_id: JobId,
    request: Request,
    service: TheService,
    user: Caller,
    after: Annotated[str | None, Query(pattern=_EVENT_ID, description="An event's id.")] = None,
    limit: LongLimit = DEFAULT_EVENTS,
    stream: Annotated[bool, Query(description="Follow the job as server-sent events.")] = False,
    last_event_id: Annotated[
        str | None, Header(pattern=_EVENT_ID, description="Where a stream that broke goes on.")
    ] = None,
) -> Page[EventView] | EventSourceResponse:
    """List a job's events, oldest first. With `stream=true` or `Accept: text/event-stream`, each
    event is sent as it happens, and the stream closes when the job ends."""
    with service.database.read() as tx:
        find(tx, user, Job, job_id)
    after = last_event_id or after
    if stream or "text/event-stream" in request.headers.get("accept", ""):
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        return EventSourceResponse(_follow(request, service, job_id, after), headers=headers)
    with service.database.read() as tx:
        return events_page(tx, job_id, after, limit)


def _next_events(
    service: Service, key: str, job_id: str, after: str | None
) -> tuple[Page[EventView], bool]:
    """Returns a stream's next events, and whether it ends after them.

    It also ends when its key is revoked, or its job is deleted or no longer shared.
    """
    with service.database.read() as tx:
        user = user_of(tx, key)
        status = visible_status(tx, user, job_id) if user else None
        if status is None:
            return Page(data=[], has_more=False), True
        return events_page(tx, job_id, after, 500), status in ENDED


async def _follow(
    request: Request, service: Service, job_id: str, after: str | None
) -> AsyncIterator[bytes]:
    sent_at, checked_at, seen = time.monotonic(), time.monotonic(), None
    while not request.app.state.is_stopping():
        is_due = time.monotonic() - checked_at > RECHECK_SECONDS
        # Usually no job has a new event. All streams share one query to find that out.
        latest = await request.app.state.queue_view.latest_event()
        if latest == seen and not is_due:
            await asyncio.sleep(POLL_SECONDS)
            continue
        events, has_ended = await run_in_threadpool(
            _next_events, service, request.state.key, job_id, after
        )
        checked_at = time.monotonic()
        seen = None if events.has_more else latest
        for event in events.data:
            yield format_sse_event(data_str=event.model_dump_json(), id=event.id)
            after, sent_at = event.id, time.monotonic()
        if events.has_more:
            continue
        if has_ended:
            return
        if time.monotonic() - sent_at > KEEP_ALIVE_SECONDS:
            yield format_sse_event(comment="still here")
            sent_at = time.monotonic()
        await asyncio.sleep(POLL_SECONDS)


@router.get("/metrics")
def list_metrics(
    job_id: JobId,
    service: TheService,
    user: Caller,
    after: AfterStep = 0,
    limit: LongLimit = DEFAULT_METRICS,
) -> Page[MetricView]:
    """List the metrics of each optimizer step, from step 1. The held-out loss before training is in
    the events and the report."""
    with service.database.read() as tx:
        find(tx, user, Job, job_id)
        return metrics_page(tx, job_id, after, limit)


@router.get("/curves")
def get_curves(
    job_id: JobId,
    service: TheService,
    user: Caller,
    after: AfterStep = 0,
    until: Annotated[int, Query(ge=1, le=2**31, description="No steps after this one.")] = 2**31,
    points: Annotated[int, Query(ge=2, le=10_000, description="The most points a curve.")] = 1000,
    width: Annotated[
        int, Query(ge=1, le=2**31, description="Steps to a point; doubled until `points` suffice.")
    ] = 1,
) -> Curves:
    """Get the metrics as columns, for drawing. Each point has the mean, the lowest and the highest
    value of a bucket of steps, so no spike is lost. To follow a job, ask again with the same
    `width` from the start of the last bucket. When `revision` changes, ask for everything."""
    with service.database.read() as tx:
        job = find(tx, user, Job, job_id)
        return read_curves(tx, job, after=after, until=until, points=points, width=width)


@router.get("/samples")
def list_samples(
    job_id: JobId,
    service: TheService,
    user: Caller,
    after: Annotated[str | None, Query(pattern=_SAMPLE_ID, description="A sample's id.")] = None,
    step: Annotated[int | None, Query(ge=1, le=2**31, description="Only this step's.")] = None,
    limit: Limit = 100,
) -> Page[SampleView]:
    """List some of the completions that RL sampled, with each grader's score, oldest first."""
    query = select(Sample).where(Sample.job_id == job_id).order_by(Sample.step, Sample.number)
    if after:
        last = tuple(map(int, after.split("-")[1:]))
        query = query.where(tuple_(Sample.step, Sample.number) > last)
    if step:
        query = query.where(Sample.step == step)
    with service.database.read() as tx:
        find(tx, user, Job, job_id)
        return page(tx, query, limit, _sample_view)


def _sample_view(row: Sample) -> SampleView:
    return from_stored(
        SampleView, row.rollout | {"id": f"sample-{row.step}-{row.number}", "step": row.step}
    )


@router.get("/logs", response_class=PlainTextResponse)
def get_logs(
    job_id: JobId, request: Request, service: TheService, user: Caller
) -> StreamingResponse:
    """Get what the job's processes have printed so far. `Range: bytes=-4096` gives the end."""
    with service.database.read() as tx:
        path = service.storage.log(find(tx, user, Job, job_id).id)
    parts: list[downloads.Part] = [(path, path.stat().st_size)] if path.exists() else []
    return downloads.stream(parts, request.headers, "text/plain; charset=utf-8", {})
