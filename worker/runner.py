"""The worker: claims work when it is woken or freed, and keeps its leases alive."""

import logging
import socket
import threading
from typing import Any

from sqlalchemy import delete
from sqlalchemy.exc import DBAPIError

from core.service import Service
from core.spec.hardware import Device
from core.store import plans, workers
from core.store.tables import Worker, new_id
from worker.children import ForkServer
from worker.planning import Planning
from worker.supervisor import Context, Supervisor
from worker.training import Training

logger = logging.getLogger("tunery")
PLANS_AT_ONCE = 4


class Runner:
    def __init__(self, service: Service, devices: list[Device]) -> None:
        self.id = new_id("worker")
        self._devices = [device.model_copy(update={"worker": self.id}) for device in devices]
        self._database, self._lease_seconds = service.database, service.settings.lease_seconds
        gpus = [device.id for device in devices if device.kind == "cuda"]
        self._context = Context(service, ForkServer(gpus, self._lease_seconds), threading.Event())
        self._lock = threading.Lock()  # over claims, and so over what is added to `_active`
        self._active: dict[Supervisor[Any], threading.Thread] = {}
        self._stopped = threading.Event()
        self._heart = threading.Thread(target=self._keep_beating, daemon=True)

    def start(self) -> None:
        self._beat()
        self._heart.start()
        self.look()

    def stop(self) -> None:
        """Running jobs checkpoint and go back to the queue."""
        with self._lock:
            self._context.stopping.set()
        for thread in list(self._active.values()):
            thread.join()
        self._stopped.set()
        self._heart.join()
        self._context.forks.close()
        with self._database.write() as tx:
            tx.execute(delete(Worker).where(Worker.id == self.id))

    def look(self) -> None:
        try:
            self.look_for_plans()
            self.look_for_jobs()
        except DBAPIError as error:
            logger.warning("Could not look for work; a wake-up will come: %s", error.orig)

    def look_for_plans(self) -> None:
        with self._lock:
            while not self._context.stopping.is_set() and self._plans_running() < PLANS_AT_ONCE:
                with self._database.write() as tx:
                    plan = plans.claim(tx, self._lease_seconds)
                if plan is None:
                    return
                self._launch(Planning(self._context, plan, self._devices, self.look))

    def look_for_jobs(self) -> None:
        with self._lock:
            while not self._context.stopping.is_set() and (free := self._free_devices()):
                with self._database.write() as tx:
                    claimed = workers.claim(tx, self.id, free, self._lease_seconds)
                if claimed is None:
                    return
                logger.info("Running %s on %s.", claimed[0].id, claimed[1].name)
                self._launch(Training(self._context, *claimed))

    def _plans_running(self) -> int:
        """A download can take an hour, and holds up no plan."""
        return sum(isinstance(s, Planning) and not s.is_downloading for s in list(self._active))

    def _free_devices(self) -> list[Device]:
        busy = [s.device for s in list(self._active) if isinstance(s, Training)]
        return [device for device in self._devices if device not in busy]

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
            try:
                self._beat()
            except Exception as error:  # whatever it was, the next beat must still come
                logger.warning("Could not renew leases: %s", getattr(error, "orig", error))

    def _beat(self) -> None:
        with self._database.write() as tx:
            worker = tx.get(Worker, self.id) or Worker(
                id=self.id,
                hostname=socket.gethostname(),
                devices=[device.model_dump() for device in self._devices],
                started_at=tx.now,
            )
            worker.alive_until = tx.now + self._lease_seconds
            tx.add(worker)
            for supervisor in list(self._active):
                supervisor.lease.renew(tx, self._lease_seconds)
        if heartbeat_file := self._context.service.settings.heartbeat_file:
            heartbeat_file.touch()
