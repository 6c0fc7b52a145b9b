"""Workers and their devices, and claiming a job for a free one."""

from sqlalchemy import select

from core.spec.hardware import Device, DeviceNeeds
from core.store import states
from core.store.database import Transaction
from core.store.scheduling import Waiting, choose
from core.store.tables import Attempt, Job, Worker


def live_workers(tx: Transaction) -> list[Worker]:
    return list(tx.scalars(select(Worker).where(Worker.alive_until > tx.now).order_by(Worker.id)))


def devices_of(worker: Worker) -> list[Device]:
    return [Device.model_validate(device | {"worker": worker.id}) for device in worker.devices]


def running_on(tx: Transaction) -> dict[tuple[str, str], str]:
    """The job on each busy device, by worker id and device id."""
    attempts = tx.scalars(select(Attempt).where(Attempt.ended_at.is_(None)))
    return {(a.worker_id, device["id"]): a.job_id for a in attempts for device in a.devices}


def queue(tx: Transaction) -> list[Waiting]:
    rows = tx.execute(
        select(Job.id, Job.priority, Job.number, Job.needs).where(Job.status == "queued")
    )
    return [Waiting(row.id, row.priority, row.number, DeviceNeeds(**row.needs)) for row in rows]


def some_job_can_start(tx: Transaction) -> bool:
    busy = running_on(tx)
    free = [d for w in live_workers(tx) for d in devices_of(w) if (w.id, d.id) not in busy]
    return bool(free) and choose(queue(tx), free) is not None


def claim(
    tx: Transaction, worker_id: str, free: list[Device], lease_seconds: float
) -> tuple[Job, Device] | None:
    chosen = choose(queue(tx), free)
    if chosen is None:
        return None
    waiting, device = chosen
    job = tx.scalars(select(Job).where(Job.id == waiting.job_id)).one()
    states.start(tx, job, worker_id, device.model_dump(), lease_seconds)
    return job, device
