"""Sends one attempt of a job to one tracker, starting from where the feed last stopped."""

import time
from contextlib import suppress

from api.background.trackers.child import TrackerFailed, TrackerProcess
from api.background.trackers.summary import summary_of
from core.folders import remove
from core.protocol.trackers import Close, Log, Open, Position, TrackerResponse
from core.service import Service
from core.store import feeds
from core.store.jobs import job_exists
from core.store.leases import LeaseLost
from core.store.tables import Feed

POLL_SECONDS = 2.0


def feed_tracker(service: Service, job_id: str, kind: str) -> None:
    with service.database.write() as tx:
        feed = feeds.claim(tx, job_id, kind, service.settings.lease_seconds)
    if feed is None:
        return
    with suppress(LeaseLost):
        _Feeder(service, feed).run()
    with service.database.read() as tx:
        if not job_exists(tx, job_id):  # the library may have written since the job was deleted
            remove(service.storage.job(job_id))


class _Feeder:
    def __init__(self, service: Service, feed: Feed) -> None:
        self._service, self._database, self._feed = service, service.database, feed
        self._renewed_at = time.monotonic()

    def run(self) -> None:
        try:
            with TrackerProcess(self._renew) as child:
                self._feed_through(child)
        except (TrackerFailed, OSError) as error:
            with self._database.write() as tx:
                feeds.failed(tx, feeds.held(tx, self._feed), f"{str(error).rstrip('.')}.")

    def _feed_through(self, child: TrackerProcess) -> None:
        attempt, answer = self._open(child)
        while True:
            with self._database.read() as tx:
                job = feeds.job_of(tx, self._feed)  # read first, or its last points could be missed
                points = feeds.points_after(tx, job.id, answer.position)
            if points:
                answer = child.ask(Log(points=points))
                with self._database.write() as tx:
                    feeds.advance(tx, self._feed, answer.position)
            # The next attempt reopens the run, because the job's spec may have changed.
            is_over = job.status != "running" or job.attempt != attempt
            if is_over and not points:
                break
            if not is_over and len(points) < feeds.BATCH_STEPS:
                child.idle(POLL_SECONDS)
        summary = summary_of(job.status, job.error, job.report)
        answer = child.ask(Close(status=job.status, summary=summary))
        with self._database.write() as tx:
            feeds.advance(tx, self._feed, answer.position)
            feeds.closed(tx, feeds.held(tx, self._feed), job)

    def _open(self, child: TrackerProcess) -> tuple[int, TrackerResponse]:
        with self._database.read() as tx:
            job = feeds.job_of(tx, self._feed)
            spec = (job.plan.result or {}).get("spec", job.spec)
        [tracker] = [each for each in job.spec["trackers"] if each["type"] == self._feed.type]
        request = Open(
            tracker=tracker,
            job_id=job.id,
            name=tracker.get("name") or job.name or job.id,
            owner=job.owner.name,
            spec={name: value for name, value in spec.items() if name != "trackers"},
            folder=self._service.storage.tracker(job.id, self._feed.type),
            position=Position.model_validate(self._feed.position),
        )
        answer = child.ask(request)
        with self._database.write() as tx:
            feeds.opened(tx, feeds.held(tx, self._feed), answer)
        return job.attempt, answer

    def _renew(self) -> None:
        seconds = self._service.settings.lease_seconds
        if time.monotonic() - self._renewed_at > seconds / 3:
            with self._database.write() as tx:
                feeds.held(tx, self._feed).due_at = tx.now + seconds
            self._renewed_at = time.monotonic()
