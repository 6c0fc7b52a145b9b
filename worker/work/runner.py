"""The worker: claims work when it is woken or freed, and keeps its leases alive."""

import logging
import socket
import threading
from collections import Counter
from typing import Any

from sqlalchemy import delete
from sqlalchemy.exc import DBAPIError

from core.service import Service
from core.spec.hardware import Device
from core.store import plans, presence, queue, recovery
from core.store.clock import ClockWatch, shift_attempts
from core.store.database import Transaction
from core.store.plan_turns import PLANS_AT_ONCE
from core.store.tables import Worker, new_id
from worker.devices.discovery import threads_for
from worker.devices.other_programs import OtherPrograms
from worker.process.children import ForkServer
from worker.work.chat import Chat
from worker.work.planning import Planning
from worker.work.supervisor import Context, Supervisor
from worker.work.training import Training

logger = logging.getLogger("tunery")
LOOK_SECONDS = 3


class Runner:
    def __init__(self, service: Service, devices: list[Device]) -> None:
        self.id = new_id("worker")
        self._devices = [device.model_copy(update={"worker": self.id}) for device in devices]
        self._database, self._lease_seconds = service.database, service.settings.lease_seconds
        # Whole GPUs sort before MIG instances, which torch can count only by starting CUDA.
        gpus = sorted(device.id for device in devices if device.kind == "cuda")
        endpoints = service.settings.judge_endpoints.values()
        key_variables = [each.key_variable for each in endpoints if each.key_variable]
        forks = ForkServer(gpus, self._lease_seconds, threads_for(devices), key_variables)
        self._context, self._storage = Context(service, forks, threading.Event()), service.storage
        self._clock = ClockWatch(self._lease_seconds)
        self._other_programs = OtherPrograms(devices)
        self.chat = Chat(self._context, self.id, devices, self.look)
        self._presence = presence.announce(self._storage.worker_lock(self.id))
        self._lock = threading.Lock()  # guards claims, and so additions to `_active`
        self._active: dict[Supervisor[Any], threading.Thread] = {}
        self._stopped = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def start(self) -> None:
        self._beat()
        self._heart.start()
        self.chat.start()
        threading.Thread(target=self._keep_looking, daemon=True).start()
        self.look()

    def stop(self) -> None:
        """Stops the worker. Running jobs save a checkpoint and return to the queue."""
        with self._lock:
            self._context.stopping.set()
        self._try_to_beat()  # the queue must stop counting on this worker's devices
        for thread in list(self._active.values()):
            thread.join()
        self.chat.join()
        self._stopped.set()
        self._heart.join()
        self._context.forks.close()
        with self._database.write() as tx:
            tx.execute(delete(Worker).where(Worker.id == self.id))
        self._storage.worker_lock(self.id).unlink(missing_ok=True)

    def look(self) -> None:
        try:
            self.look_for_jobs()
            self.look_for_plans()
        except DBAPIError as error:
            logger.warning("Could not look for work; a wake-up will come: %s", error.orig)

    def look_for_plans(self) -> None:
        with self._lock:
            while not self._context.stopping.is_set() and self._plans_running() < PLANS_AT_ONCE:
                with self._database.write() as tx:
                    plan = plans.claim(tx, self.id, self._lease_seconds)
                if plan is None:
                    return
                self._launch(Planning(self._context, plan, self._devices, self.look))

    def look_for_jobs(self) -> None:
        with self._lock:
            if self._context.stopping.is_set():
                return
            others_bytes = self._others_bytes()
            with self._database.write() as tx:
                self._own_row(tx).others_bytes = others_bytes
                self._follow_clock(tx)
                if not self._clock.is_steady:  # other workers' jobs would seem past their limits
                    return
                # A job that was cancelled has left the queue, but perhaps not yet its device.
                ending = [each for each in self._trainings() if not each.lease.is_held(tx)]
                unvacated = {device.id for each in ending for device in each.devices}
                claimed = queue.claim(tx, self.id, self._lease_seconds, unvacated)
            for job, devices in claimed:
                logger.info("Running %s on %s.", job.id, ", ".join(d.id for d in devices))
                self._launch(Training(self._context, job, devices))

    def _plans_running(self) -> int:
        """Returns how many plans are being made. Downloads can take an hour, so they don't
        count."""
        return sum(isinstance(s, Planning) and not s.is_downloading for s in list(self._active))

    def _trainings(self) -> list[Training]:
        return [each for each in list(self._active) if isinstance(each, Training)]

    def _others_bytes(self) -> dict[str, int]:
        planned: Counter[str] = Counter()
        for each in self._trainings():
            planned.update({device.id: each.memory_bytes for device in each.devices})
        if reservation := self.chat.reservation:
            planned[reservation.device] += reservation.memory_bytes
        return self._other_programs.held_bytes(planned)

    def _launch(self, supervisor: Supervisor[Any]) -> None:
        thread = threading.Thread(target=self._supervise, args=[supervisor], daemon=True)
        self._active[supervisor] = thread
        thread.start()

    def _supervise(self, supervisor: Supervisor[Any]) -> None:
        try:
            supervisor.run()
        finally:
            del self._active[supervisor]
            self.look()

    def _keep_beating(self) -> None:
        while not self._stopped.wait(self._lease_seconds / 6):
            self._try_to_beat()

    def _keep_looking(self) -> None:
        """Looks for work regularly, as no wake-up comes when other programs free memory or when the
        API or the broker is down."""
        while not self._stopped.wait(LOOK_SECONDS):
            try:
                self.look()
            except Exception:
                logger.exception("Could not look for work.")

    def _try_to_beat(self) -> None:
        try:
            self._beat()
        except Exception as error:  # whatever it was, the next beat must still come
            logger.warning("Could not renew leases: %s", getattr(error, "orig", error))

    def _beat(self) -> None:
        with self._database.write() as tx:
            self._follow_clock(tx)
            self._own_row(tx).is_draining |= self._context.stopping.is_set()
            for supervisor in list(self._active):
                supervisor.lease.renew(tx, self._lease_seconds)
            plans.fail_overdue(tx, self.id)
            for work_id in recovery.reap(tx, self._storage) if self._clock.is_steady else ():
                logger.warning("Took %s back from a worker that is gone.", work_id)
        if heartbeat_file := self._context.service.settings.heartbeat_file:
            heartbeat_file.touch()

    def _follow_clock(self, tx: Transaction) -> None:
        if step := self._clock.step(tx.now):
            logger.warning("The clock was set by %+.0f s.", step)
            shift_attempts(tx, self.id, step)
            plans.shift_starts(tx, self.id, step)

    def _own_row(self, tx: Transaction) -> Worker:
        worker = tx.get(Worker, self.id) or Worker(
            id=self.id,
            hostname=socket.gethostname(),
            devices=[device.model_dump() for device in self._devices],
            others_bytes=self._others_bytes(),
            is_draining=False,
            started_at=tx.now,
        )
        worker.alive_until = tx.now + self._lease_seconds
        tx.add(worker)
        return worker
