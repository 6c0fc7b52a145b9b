"""The routes by which a user's own process fetches its jobs' calls, and posts their results."""

import asyncio
import json
import re
import secrets
import time
from collections import defaultdict
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Path, Request, Response
from starlette.concurrency import run_in_threadpool

from api.http.dependencies import Caller, Notify, TheService
from api.schemas.connections import (
    CallResult,
    CallsRequest,
    CallsView,
    ConnectionRequest,
    ConnectionView,
    ResultsRequest,
)
from core.errors import TuneryError
from core.protocol.calls import BATCHES, whole_files, write_json
from core.service import Service
from core.store import connections, handler_trials
from core.store.accounts import find
from core.store.tables import Job, User

router = APIRouter(prefix="/connections", tags=["Graders on your machine"])
ConnectionId = Annotated[str, Path(description="The connection's id.")]
WAIT_SECONDS = 2  # less than `connections.HANG_UP_SECONDS`, so a live process renews in time
CHECK_SECONDS = 0.5
SHORTEST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.004, 0.025
RESPONSE_BYTES = 8 * 2**20  # after which no further batch is added to a response
_CALL_ID = re.compile(r"([0-9a-f]{16})-\d+")


@router.post("")
def open_connection(
    offer: ConnectionRequest, service: TheService, user: Caller, notify: Notify
) -> ConnectionView:
    """Offer to run the `client` graders or environments of your own jobs. The connection lives as
    long as it keeps asking for calls."""
    with service.database.write() as tx:
        opened = connections.open_connection(tx, service.storage, user, offer.jobs, offer.handlers)
    notify()
    return ConnectionView(id=opened.id)


@router.post("/{connection_id}/calls", response_model=CallsView)
async def fetch_calls(
    connection_id: ConnectionId,
    asked: CallsRequest,
    request: Request,
    service: TheService,
    user: Caller,
) -> Response:
    """Get the calls that wait for this connection. Ask again at once, even while calls run: a
    process that has not asked for 15 s is taken to have gone."""
    poll = _Poll(service, user, connection_id, asked)
    began = time.monotonic()
    while not await run_in_threadpool(poll.has_news) and asked.wait:
        waited = time.monotonic() - began
        if waited > WAIT_SECONDS or request.app.state.is_stopping():
            break
        if await request.is_disconnected():
            await run_in_threadpool(poll.note_hang_up)
            break
        await asyncio.sleep(min(SHORTEST_PAUSE_SECONDS + waited / 50, LONGEST_PAUSE_SECONDS))
    # The calls hold users' rows, in which FastAPI's encoder would refuse a NaN.
    return Response(await run_in_threadpool(json.dumps, poll.news), media_type="application/json")


@router.post("/{connection_id}/results")
def post_results(
    connection_id: ConnectionId,
    posted: ResultsRequest,
    service: TheService,
    user: Caller,
    notify: Notify,
) -> ConnectionView:
    """Post the results of calls, or of a trial."""
    if posted.trial:
        _judge_trial(service, user, connection_id, posted)
        notify()
    else:
        with service.database.read() as tx:
            connections.find_connection(tx, user, connection_id)
        _pass_on(service, connection_id, posted.results)
    return ConnectionView(id=connection_id)


@router.delete("/{connection_id}")
def close_connection(
    connection_id: ConnectionId, service: TheService, user: Caller, notify: Notify
) -> ConnectionView:
    """Stop serving. A job that needs the connection saves a checkpoint, and waits for another."""
    with service.database.write() as tx:
        connections.close(tx, service.storage, connections.find_connection(tx, user, connection_id))
    notify()
    return ConnectionView(id=connection_id)


class _Poll:
    """One request for calls. It looks at the files often, and at the database seldom."""

    def __init__(self, service: Service, user: User, connection_id: str, asked: CallsRequest):
        self._service, self._user, self._id, self._asked = service, user, connection_id, asked
        self._checked_at: float | None = None
        self.news: dict[str, Any] = {"calls": [], "batches": [], "trials": [], "is_finished": False}

    def has_news(self) -> bool:
        if self._checked_at is None or time.monotonic() - self._checked_at > CHECK_SECONDS:
            self._check()
            self._checked_at = time.monotonic()
        self._read_batches()
        return any(self.news.values())

    def note_hang_up(self) -> None:
        with self._service.database.write() as tx:
            connections.note_hang_up(tx, connections.find_connection(tx, self._user, self._id))

    def _check(self) -> None:
        database, storage = self._service.database, self._service.storage
        with database.read() as tx:
            connection = connections.find_connection(tx, self._user, self._id)
            is_due = connections.is_renewal_due(tx, connection)
            jobs = handler_trials.unfinished_jobs(tx, connection)
        if is_due:
            with database.write() as tx:
                connections.renew(
                    tx, storage, connections.find_connection(tx, self._user, self._id)
                )
        self.news["is_finished"] = not jobs
        self.news["trials"] = [
            {"id": f"{job.id} {name}", "calls": [call.model_dump() for call in calls]}
            for job in jobs
            for name, calls in handler_trials.due(storage, connection, job).items()
            if f"{job.id} {name}" not in self._asked.trying
        ]

    def _read_batches(self) -> None:
        size, received = 0, set(self._asked.received)
        for path in whole_files(self._service.storage.connection(self._id) / BATCHES):
            with suppress(FileNotFoundError):  # an earlier request, sent again, has removed it
                if path.name in received:
                    path.unlink()
                elif size < RESPONSE_BYTES:
                    size += len(batch := path.read_bytes())
                    self.news["calls"] += json.loads(batch)
                    self.news["batches"].append(path.name)


def _pass_on(service: Service, connection_id: str, results: list[CallResult]) -> None:
    """Writes each result where the process that made its call looks for it."""
    by_channel = defaultdict(list)
    for result in results:
        if not (call_id := _CALL_ID.fullmatch(result.id)):
            message = f"'{result.id}' is not the id of a call."
            raise TuneryError(message, code="invalid_value", param="results")
        by_channel[call_id[1]].append(dict(result))
    for channel, own in by_channel.items():
        folder = service.storage.connection(connection_id) / channel
        with suppress(FileNotFoundError):  # no process has sent this connection such a call
            write_json(folder / secrets.token_hex(8), own)


def _judge_trial(service: Service, user: User, connection_id: str, posted: ResultsRequest) -> None:
    """Judges a trial, unless that was done before or its job has ended."""
    job_id, _, name = str(posted.trial).partition(" ")
    outcomes = {each.id: handler_trials.Outcome(each.result, each.error) for each in posted.results}
    with service.database.write() as tx:
        connection = connections.find_connection(tx, user, connection_id)
        rows = [row for row in handler_trials.unfinished_jobs(tx, connection) if row.id == job_id]
        calls = handler_trials.due(service.storage, connection, rows[0]).get(name) if rows else None
        if calls is None:
            return
        if lacking := [call.id for call in calls if call.id not in outcomes]:
            message = f"The trial's call '{lacking[0]}' has no result. Post them all together."
            raise TuneryError(message, code="invalid_value", param="results")
        handler_trials.judge(tx, find(tx, user, Job, job_id), name, calls, outcomes)
