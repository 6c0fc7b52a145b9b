"""A fast path for the four requests that clients poll: a job, its metrics, its events, the queue.

Routing, dependencies and their thread switches cost more than building these responses. So a plain
poll that succeeds is served here, by the same functions that its route uses. Any other request, and
any poll that would be refused, goes on to the routes.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from urllib.parse import parse_qsl

from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from api.views.history import DEFAULT_EVENTS, DEFAULT_METRICS, events_page, metrics_page
from api.views.jobs import job_view
from api.views.queue import DEFAULT_ENTRIES, QueueView
from api.views.visibility import visible_status
from core.store.accounts import user_of
from core.store.database import Database, Transaction
from core.store.tables import User

_JOB = r"/v1/jobs/(?P<job_id>[\w-]+)"
_LIMIT = r"limit=(?:[1-9][0-9]{0,3}|10000)"


@dataclass(frozen=True)
class _Poll:
    name: str  # the route's name, for the request metrics
    url: re.Pattern[str]


def _poll(name: str, path: str, *parameters: str) -> _Poll:
    query = f"(?:(?:{'|'.join(parameters)})(?:&|$))*" if parameters else ""
    return _Poll(name, re.compile(rf"{path}\?{query}", re.ASCII))


_POLLS = (
    _poll("get_job", _JOB),
    _poll("list_metrics", f"{_JOB}/metrics", _LIMIT, "after=[0-9]{1,9}"),
    _poll("list_events", f"{_JOB}/events", _LIMIT, "after=evt-[0-9]{1,18}"),
    _poll("list_queue", "/v1/queue", _LIMIT),
)


class QuickPolls:
    def __init__(self, app: ASGIApp, database: Database) -> None:
        self._app, self._database = app, database

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = self._answerer(scope) if scope.get("method") == "GET" else None
        body = await run_in_threadpool(answer) if answer else None
        respond = Response(body, media_type="application/json") if body else self._app
        await respond(scope, receive, send)

    def _answerer(self, scope: Scope) -> Callable[[], bytes | None] | None:
        """Returns a function that builds the response's body, if the request is a plain poll."""
        headers, query = Headers(scope=scope), scope["query_string"].decode("latin-1")
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_stream = "last-event-id" in headers or "event-stream" in headers.get("accept", "")
        if scheme != "Bearer" or is_stream or "?" in scope["path"]:
            return None
        for poll in _POLLS:
            if found := poll.url.fullmatch(f"{scope['path']}?{query}"):
                given = dict(parse_qsl(query)) | found.groupdict()
                return partial(self._answer, scope, poll, key, given)
        return None

    def _answer(self, scope: Scope, poll: _Poll, key: str, given: dict[str, str]) -> bytes | None:
        queue_view: QueueView = scope["app"].state.queue_view
        view: BaseModel | None = None
        with self._database.read() as tx:
            if (user := user_of(tx, key)) is None:
                return None
            if poll.name == "get_job":
                view = job = job_view(tx, user, given["job_id"])
            elif poll.name != "list_queue":
                view = _history(tx, user, poll.name, given)
        # `queue_view` may need its own connection, so call it after this one is released.
        if poll.name == "list_queue":
            view = queue_view.page(user, None, int(given.get("limit", DEFAULT_ENTRIES)))
        elif poll.name == "get_job" and job:
            queue_view.with_positions([job])
        if view is None:
            return None
        scope["route"] = poll
        return view.model_dump_json().encode()


def _history(tx: Transaction, user: User, name: str, given: dict[str, str]) -> BaseModel | None:
    job_id, after = given["job_id"], given.get("after")
    if visible_status(tx, user, job_id) is None:
        return None
    if name == "list_events":
        return events_page(tx, job_id, after, int(given.get("limit", DEFAULT_EVENTS)))
    return metrics_page(tx, job_id, int(after or 0), int(given.get("limit", DEFAULT_METRICS)))
