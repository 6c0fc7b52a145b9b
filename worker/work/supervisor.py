"""Supervising stages under a lease: what planning and training have in common."""

import logging
import sys
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from sqlalchemy.exc import DBAPIError, InterfaceError, InternalError, OperationalError

from core.errors import TuneryError, explain
from core.folders import remove
from core.protocol.tasks import Failed, Finished, Note, Stopped, Update
from core.service import Service
from core.store import recovery
from core.store.database import Transaction
from core.store.jobs import job_exists
from core.store.leases import Lease, Leased, LeaseLost
from core.store.tables import Json
from worker.process.children import BEAT, LAPSED, STOP, Child, ForkServer
from worker.process.vitals import Vitals

logger = logging.getLogger("tunery")
Result = TypeVar("Result")
SYNC_SECONDS = 0.25
MAX_LOG_BYTES = 256 * 2**20
_OUTAGES = (OperationalError, InterfaceError, InternalError)


@dataclass(frozen=True)
class Context:
    service: Service
    forks: ForkServer
    stopping: threading.Event


class Interrupted(Exception):
    """The stage was stopped on request, and the work should be taken up again."""


class Lost(Exception):
    """The stage crashed, hung or was killed. Another attempt may do better."""

    def __init__(self, fault: recovery.Fault) -> None:
        self.fault = fault


class Supervisor(Generic[Leased]):
    def __init__(self, context: Context, lease: Lease[Leased], job_id: str | None) -> None:
        self.lease: Lease[Leased] = lease
        self.context, self.storage, self.job_id = context, context.service.storage, job_id
        self.can_checkpoint = False  # whether the running stage has work to save before it stops
        self._is_ending = self._is_asked_to_stop = False

    def work(self) -> None:
        raise NotImplementedError

    def fail(self, tx: Transaction, row: Leased, error: Json) -> None:
        raise NotImplementedError

    def release(self, tx: Transaction, row: Leased) -> None:
        raise NotImplementedError

    def record(self, tx: Transaction, row: Leased, update: Update) -> None:
        raise NotImplementedError

    def is_asked_to_stop(self, row: Leased) -> bool:
        return False

    def observe(self, tx: Transaction, row: Leased) -> None:
        """Passes on to the running stage what it must know of the database. It may only read."""

    def tidy(self) -> None:
        """Delete the half-written files of work that did not finish."""

    def run(self) -> None:
        """Does the work, and records its outcome. If that is impossible, the lease expires."""
        with suppress(LeaseLost):
            try:
                self.work()
            except Exception as error:
                self.tidy()
                self._is_ending = True
                self._end(error)
        self._tidy_if_deleted()

    def _end(self, error: Exception) -> None:
        if isinstance(error, LeaseLost):
            return
        if isinstance(error, Interrupted) or self.context.stopping.is_set():
            self.write(self.release)
        elif isinstance(error, Lost):
            self._log(f"{error.fault.what}\n".encode())
            self.write(partial(recovery.take_back, fault=error.fault))
        else:
            if not isinstance(error, TuneryError):
                logger.error("The supervisor of %s failed.", self.lease.id, exc_info=error)
            failure = Failed.of(error).model_dump(exclude={"kind"})
            logger.info("%s failed: %s", self.job_id or self.lease.id, failure["message"])
            self.write(lambda tx, row: self.fail(tx, row, failure))

    def write(self, change: Callable[[Transaction, Leased], Result]) -> Result:
        """Changes the leased row in a transaction, and retries while the database is down."""
        while True:
            try:
                with self.context.service.database.write() as tx:
                    return change(tx, self.lease.row(tx))
            except _OUTAGES as error:
                self._note_outage(error)
                if self.context.stopping.wait(1):
                    raise LeaseLost from error

    def run_stage(self, stage: str, task: Any, gpus: list[str]) -> Finished:
        """Runs a stage in a new process, copying its updates to SQL."""
        if self.context.stopping.is_set():
            raise Interrupted
        if self.job_id:
            self._log(f"--- {time.strftime('%F %T')} {stage} ---\n".encode())
        service = self.context.service
        hub_user = self.write(lambda tx, row: service.hub_user(tx, row.owner_id))
        with closing(self.context.forks.start(stage, task, gpus, self._log, hub_user)) as child:
            outcome = self._follow(child)
        if isinstance(outcome, Failed):
            if self.job_id:
                self._log(f"{outcome.message}\n".encode())
            raise outcome.as_error()
        if isinstance(outcome, Stopped):
            raise Interrupted
        return outcome

    def _follow(self, child: Child) -> Finished | Stopped | Failed:
        outcome, synced_at = None, time.monotonic()
        updates: list[Update] = []
        vitals = Vitals(child, self.context.service.settings.stall_seconds)
        while child.is_running:
            for message in child.receive(max(synced_at + SYNC_SECONDS - time.monotonic(), 0)):
                if isinstance(message, Finished | Stopped | Failed):
                    outcome = message
                else:
                    updates.append(message)
                    vitals.note(message)
            if time.monotonic() - synced_at < SYNC_SECONDS:
                continue
            if stall := vitals.stall():
                raise Lost(stall)
            if self.job_id and (silence_warning := vitals.silence_warning()):
                updates.append(Note(type="slow", level="warn", message=silence_warning))
            if self._sync(updates):
                updates = []
                child.say(BEAT)
            synced_at = time.monotonic()
            if outcome is None and (self._is_asked_to_stop or self.context.stopping.is_set()):
                if not self.can_checkpoint:
                    raise Interrupted
                child.say(STOP)
        if not isinstance(outcome, Finished):
            self.tidy()  # first, since what is half written may have filled the database's disk
        if updates:
            self.write(lambda tx, row: self._record_all(tx, row, updates))
        if outcome is None and vitals.was_killed_for_memory():
            return Failed.of(MemoryError())
        if outcome is None:
            raise Lost(recovery.WORKER_LOST if child.ending == LAPSED else vitals.crash())
        return outcome

    def _sync(self, updates: list[Update]) -> bool:
        """Records the updates, and returns whether the lease was confirmed.

        If the database is down it returns False, and the stage runs on for one lease period.
        """
        database = self.context.service.database
        try:
            with database.write() if updates else database.read() as tx:
                row = self.lease.row(tx)
                self._record_all(tx, row, updates)
                self.observe(tx, row)
                self._is_asked_to_stop = self.is_asked_to_stop(row)
        except _OUTAGES as error:
            self._note_outage(error)
            return False
        return True

    def _note_outage(self, error: DBAPIError) -> None:
        if explain(error).code == "disk_full" and not self._is_ending:
            raise explain(error) from error  # waiting would not help; failing frees space
        logger.warning("The database does not answer: %s", str(error.orig).partition("\n")[0])

    def _record_all(self, tx: Transaction, row: Leased, updates: list[Update]) -> None:
        for update in updates:
            self.record(tx, row, update)

    def _log(self, lines: bytes) -> None:
        if self.job_id is None:
            sys.stderr.write(lines.decode(errors="replace"))  # the worker's own log
            return
        path = self.storage.log(self.job_id)
        # A full disk must not hide the message that says so.
        with suppress(OSError), path.open("ab") as log:
            if log.tell() < MAX_LOG_BYTES:
                full = log.tell() + len(lines) >= MAX_LOG_BYTES
                log.write(lines + b"--- the log is full; no more is kept ---\n" * full)

    def _tidy_if_deleted(self) -> None:
        """Removes the folder of a deleted job, which its process may have written to afterwards."""
        if self.job_id:
            with suppress(*_OUTAGES), self.context.service.database.read() as tx:
                if not job_exists(tx, self.job_id):
                    remove(self.storage.job(self.job_id))
