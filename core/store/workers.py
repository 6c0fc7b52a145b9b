"""Workers and their devices."""

from collections import defaultdict

from sqlalchemy import select

from core.errors import TuneryError
from core.scheduling.snapshot import DeviceId, WorkerDevice
from core.spec.hardware import Device
from core.store import states
from core.store.database import Transaction
from core.store.tables import Attempt, Job, Worker


def live_workers(tx: Transaction) -> list[Worker]:
    return list(tx.scalars(select(Worker).where(Worker.alive_until > tx.now).order_by(Worker.id)))


def find_worker(tx: Transaction, worker_id: str) -> Worker:
    worker = tx.get(Worker, worker_id)
    if worker is None or worker.alive_until <= tx.now:
        message = f"There is no live worker '{worker_id[:100]}'. GET /v1/workers lists them."
        raise TuneryError(message, code="not_found")
    return worker


def devices_of(worker: Worker) -> list[Device]:
    return [Device.model_validate(device | {"worker": worker.id}) for device in worker.devices]


def offered_devices(tx: Transaction) -> list[WorkerDevice]:
    return [
        WorkerDevice(
            worker.id, device, (worker.others_bytes or {}).get(device.id, 0), worker.is_draining
        )
        for worker in live_workers(tx)
        for device in devices_of(worker)
    ]


def running_on(tx: Transaction) -> dict[DeviceId, list[str]]:
    """Returns the ids of the jobs on each busy device, the earliest started first."""
    jobs = defaultdict(list)
    attempts = tx.scalars(select(Attempt).where(Attempt.ended_at.is_(None)))
    for attempt in sorted(attempts, key=lambda attempt: attempt.started_at):
        for device in attempt.devices:
            jobs[attempt.worker_id, device["id"]].append(attempt.job_id)
    return dict(jobs)


def jobs_of(tx: Transaction, worker_id: str) -> list[Job]:
    its_attempts = select(Attempt.job_id).filter_by(ended_at=None, worker_id=worker_id)
    return list(tx.scalars(select(Job).where(Job.id.in_(its_attempts))))


def drain(tx: Transaction, worker: Worker, *, now: bool) -> None:
    worker.is_draining = True
    for job in jobs_of(tx, worker.id) if now else ():
        if job.stop_reason is None:
            states.ask_to_stop(tx, job, "drain")
