"""The API's background thread, which keeps the queue moving.

It takes back work from dead workers, asks jobs to yield, wakes workers, advances sweeps, and starts
the threads that serve webhooks and trackers. So a request never waits for the broker, and a lost
wake-up costs only a second.
"""

import logging
import threading
import time
from functools import partial

from api.background.threads import BackgroundThreads
from api.background.trackers.feeder import feed_tracker
from api.background.webhook_sender import send_due
from core.folders import remove
from core.service import Service
from core.store import (
    chats,
    checkpoints,
    connections,
    feeds,
    halving,
    plans,
    queue,
    recovery,
    sweeps,
    webhooks,
    workers,
)
from core.store.clock import ClockWatch

logger = logging.getLogger("tunery")
SWEEP_SECONDS = 1.0
TIDY_SECONDS = 60.0
MOST_ENDPOINTS_AT_ONCE = 200
MOST_FEEDS_OF_A_TRACKER = 32  # each is a process


class Sweeper:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._notified = threading.Event()
        self._tidied_at = time.monotonic()
        self._last_fault: str | None = None
        self._clock = ClockWatch(service.settings.lease_seconds)
        self._threads = BackgroundThreads()

    def start(self) -> None:
        threading.Thread(target=self._run, daemon=True).start()

    def notify(self) -> None:
        """Runs the sweeper now. Call it after a commit that created work."""
        self._notified.set()

    def _run(self) -> None:
        while True:
            self._notified.wait(SWEEP_SECONDS)
            self._notified.clear()
            try:
                if not self._clock_is_steady():
                    continue  # leases and time limits would seem to have run out
                self._reap()
                self._start_notifications()
                self._tidy()
                self._schedule_and_wake()
                self._advance_sweeps()
                self._last_fault = None
            except Exception as error:
                if self._last_fault != (fault := str(error).partition("\n")[0]):
                    logger.warning("Cannot reach the broker or the database; will retry: %s", fault)
                self._last_fault = fault

    def _clock_is_steady(self) -> bool:
        with self._service.database.read() as tx:
            self._clock.step(tx.now)
        return self._clock.is_steady

    def _reap(self) -> None:
        storage = self._service.storage
        with self._service.database.read() as tx:
            if not (recovery.expired(tx) or recovery.dead_workers(tx, storage)):
                return
        with self._service.database.write() as tx:
            for work_id in recovery.reap(tx, storage):
                logger.warning("Took %s back from a worker that is gone.", work_id)

    def _start_notifications(self) -> None:
        service, start = self._service, self._threads.start
        with service.database.read() as tx:
            endpoints, due_feeds = webhooks.endpoints_due(tx), feeds.due(tx)
        for webhook_id in endpoints:
            send = partial(send_due, service, webhook_id)
            start("webhook", webhook_id, send, MOST_ENDPOINTS_AT_ONCE)
        for job_id, kind in due_feeds:
            feed = partial(feed_tracker, service, job_id, kind)
            start(kind, job_id, feed, MOST_FEEDS_OF_A_TRACKER)

    def _advance_sweeps(self) -> None:
        with self._service.database.read() as tx:
            if not halving.due_decisions(tx):
                return
        with self._service.database.write() as tx:
            for decide in halving.due_decisions(tx):
                decide()
        self.notify()  # the trials that go on are queued

    def _schedule_and_wake(self) -> None:
        with self._service.database.read() as tx:
            live = len(workers.live_workers(tx))
            has_plans, orders = plans.next_pending(tx) is not None, queue.decide(tx)
            has_chats = bool(chats.waiting(tx))
        if orders.has_stops_or_reservations:
            with self._service.database.write() as tx:
                queue.give_orders(tx)
        # Send one per worker, because a busy worker may take a wake-up meant for an idle one.
        if live and has_chats:
            self._service.broker.wake("chats", live)
        if live and has_plans:
            self._service.broker.wake("plans", live)
        if orders.decision.starts:
            self._service.broker.wake("jobs", live)

    def _tidy(self) -> None:
        if time.monotonic() - self._tidied_at < TIDY_SECONDS:
            return
        self._tidied_at = time.monotonic()
        self._service.storage.keep_reserve()
        self._service.broker.prune()
        with self._service.database.write() as tx:
            recovery.forget_old(tx, self._service.storage)
            chats.forget_abandoned(tx, self._service.storage)
            connections.forget_old(tx, self._service.storage)
            checkpoints.expire(tx, self._service.storage)
            webhooks.forget_old(tx)
            sweeps.forget_empty(tx)
        for path in self._service.storage.files.glob("*.partial"):  # from an API that was killed
            if time.time() - path.stat().st_mtime > recovery.KEEP_SECONDS:
                remove(path)
