"""The queue as users see it. One result is cached for all who ask at about the same time."""

import threading
import time
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import func, select
from starlette.concurrency import run_in_threadpool

from api.http.paging import by_id
from api.schemas.jobs import JobView, Page, QueuePlace, WaitReason
from api.schemas.team import QueueEntry
from api.views.jobs import PRIORITY_NAMES
from core.scheduling.schedule import schedule
from core.scheduling.simulation import forecast_starts
from core.service import Service
from core.spec.client_handlers import described
from core.store import dependencies, job_handlers
from core.store.queue import Queue, read_queue
from core.store.tables import Event, User

DEFAULT_ENTRIES = 100
FRESH_SECONDS = 1.0
# A queue that takes over SLOW_SECONDS to compute gets at most TIME_SHARE of the API's time.
SLOW_SECONDS, TIME_SHARE = 0.1, 0.1
_REASONS = {
    "starting": "A device is free, and its worker is about to start the job.",
    "making_room": "A running job is saving a checkpoint, or chat is unloading, to free memory.",
    "devices_busy": "It is next for its devices, which are busy.",
    "behind_others": "Jobs before it are waiting for the same devices.",
    "device_limit": "With it, its owner would hold more devices than max_running_devices allows.",
    "other_programs": "Programs outside Tunery hold the memory that it needs.",
    "draining": "Every worker that could run it is being drained.",
    "no_device": "No live worker has the devices that its plan needs.",
    "validating": "It is being checked and planned, or its weights are downloading.",
    "dependency": "It needs a job that has not finished.",
    "paused": "It is paused.",
}
_LATEST_EVENT = select(func.max(Event.number))
_BY_STATUS = {"validating": "validating", "waiting": "dependency", "paused": "paused"}
_ORDER = ["running", "queued", "waiting", "validating", "paused"]


@dataclass(frozen=True)
class _CachedQueue:
    entries: dict[str, QueueEntry]
    shared: set[str]
    event: int  # the number of the latest event that it reflects
    made_at: float
    cost_seconds: float


class QueueView:
    def __init__(self, service: Service) -> None:
        self._database, self._lock = service.database, threading.Lock()
        self._cached: _CachedQueue | None = None
        self._changed_at = 0.0
        self._latest_event, self._event_read_at = 0, 0.0

    def forget(self) -> None:
        """Marks the cached queue as stale. Call it after a commit that may have changed the
        queue."""
        self._changed_at = time.monotonic()

    def page(self, user: User, after: str | None, limit: int) -> Page[QueueEntry]:
        """Returns part of the queue, without the names that the user may not see."""
        cached = self._current(self._read_latest_event())
        page = by_id(list(cached.entries.values()), after, limit)
        page.data = [
            entry
            if user.is_admin or entry.owner == user.name or entry.id in cached.shared
            else entry.model_copy(update={"name": None})
            for entry in page.data
        ]
        return page

    def with_positions(self, views: list[JobView]) -> list[JobView]:
        """Fills in each waiting job's `queue` field. Call it outside a transaction."""
        in_line = {view.id: view.status for view in views if view.status in ("queued", "waiting")}
        entries = self._current(statuses=in_line).entries if in_line else {}
        for view in views:
            entry = entries.get(view.id)
            if entry and entry.status == view.status and entry.reason:
                view.queue = QueuePlace(**{f: getattr(entry, f) for f in QueuePlace.model_fields})
            elif view.status in _ORDER[1:]:
                # The job is not queued in the cached queue: it has just started or just arrived.
                code = _BY_STATUS.get(view.status) or (
                    "starting" if entry and entry.status == "running" else "behind_others"
                )
                view.queue = QueuePlace(position=None, reason=_reason(code), estimated_start=None)
        return views

    async def latest_event(self) -> int:
        """Returns the number of the latest event of any job, cached for a fifth of a second."""
        if time.monotonic() - self._event_read_at > 0.2:
            self._event_read_at = time.monotonic()
            self._latest_event = await run_in_threadpool(self._read_latest_event)
        return self._latest_event

    def _read_latest_event(self) -> int:
        with self._database.engine.connect() as connection:
            return connection.scalar(_LATEST_EVENT) or 0

    def _current(
        self, event: int | None = None, statuses: dict[str, Any] | None = None
    ) -> _CachedQueue:
        with self._lock:
            if self._cached is None or self._is_stale(self._cached, event, statuses or {}):
                self._cached = self._compute()
            return self._cached

    def _is_stale(self, cached: _CachedQueue, event: int | None, statuses: dict[str, Any]) -> bool:
        age = time.monotonic() - cached.made_at
        if cached.cost_seconds > SLOW_SECONDS:
            return age > cached.cost_seconds / TIME_SHARE
        shown = {job_id: getattr(cached.entries.get(job_id), "status", 0) for job_id in statuses}
        has_changed = self._changed_at > cached.made_at or event not in (None, cached.event)
        return age > FRESH_SECONDS or has_changed or shown != statuses

    def _compute(self) -> _CachedQueue:
        made_at, began, event = time.monotonic(), time.thread_time(), self._read_latest_event()
        with self._database.read() as tx:
            queue = read_queue(tx, also=("waiting", "validating", "paused"))
            needs = dependencies.of_jobs(
                tx, [r.id for r in queue.rows.values() if r.status == "waiting"]
            )
        awaits = {
            job_id: {d.needed_id for d in row if d.checkpoint_id is None} & queue.rows.keys()
            for job_id, row in needs.items()
        }
        shared = {row.id for row in queue.rows.values() if row.shared}
        entries = {entry.id: entry for entry in _entries(queue, awaits)}
        return _CachedQueue(entries, shared, event, made_at, time.thread_time() - began)


def _entries(queue: Queue, awaits: dict[str, set[str]]) -> list[QueueEntry]:
    snapshot = queue.snapshot
    decision = schedule(snapshot)
    reasons = decision.reasons
    yields = {job_id: round(snapshot.now + wait) for job_id, wait in decision.yields_in.items()}
    positions = {job_id: number for number, job_id in enumerate(reasons, 1)}
    chained = [job_id for job_id in awaits if job_id not in queue.awaited_handlers]
    with_chains = [*snapshot.waiting, *(queue.demands[job_id] for job_id in chained)]
    starts = forecast_starts(replace(snapshot, waiting=with_chains), awaits)

    def entry(row: Any) -> QueueEntry:
        demand, code = queue.demands.get(row.id), reasons.get(row.id) or _BY_STATUS.get(row.status)
        reason = _reason(code) if code else None
        # A job that waits for another job says that first.
        if row.id in queue.awaited_handlers and not awaits.get(row.id):
            reason = _client_reason(row.id, queue.awaited_handlers[row.id])
        return QueueEntry(
            id=row.id,
            owner=queue.owners[row.owner_id].name,
            name=row.name,
            status=row.status,
            priority=PRIORITY_NAMES[row.priority],
            devices=demand.needs.count if demand else None,
            memory_bytes=demand.needs.memory_bytes if demand else None,
            position=positions.get(row.id),
            reason=reason,
            estimated_start=round(starts[row.id]) if row.id in starts else None,
            estimated_seconds=round(demand.seconds) if demand else None,
            estimated_yield=yields.get(row.id),
            created_at=int(row.created_at),
        )

    def turn(row: Any) -> tuple[int, int, int]:
        return _ORDER.index(row.status), positions.get(row.id, 0), row.number

    return [entry(row) for row in sorted(queue.rows.values(), key=turn)]


def _client_reason(job_id: str, handlers: list[str]) -> WaitReason:
    awaited = " and the ".join(map(described, handlers))
    message = (
        f"It waits for its owner's process to serve the {awaited}. If none is running, start one: "
        f"{job_handlers.how_to_serve(job_id, handlers)}."
    )
    return WaitReason(code="client", message=message)


def _reason(code: str) -> WaitReason:
    return WaitReason(code=code, message=_REASONS[code])
