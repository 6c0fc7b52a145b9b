"""Workers."""

from typing import Annotated

from fastapi import APIRouter, Path, Query

from api.http.dependencies import Admin, Caller, Notify, TheService
from api.http.paging import After, LongLimit
from api.schemas.jobs import Page
from api.schemas.team import ChatMemory, DeviceView, WorkerView
from core.scheduling.snapshot import DeviceId
from core.store import workers
from core.store.database import Transaction
from core.store.tables import StoredChatReservation, Worker

router = APIRouter(prefix="/workers", tags=["Operations"])
WorkerId = Annotated[str, Path(description="The worker's id.")]


@router.get("")
def list_workers(
    service: TheService, _: Caller, after: After = None, limit: LongLimit = 100
) -> Page[WorkerView]:
    """List the live workers, and what runs on their devices."""
    with service.database.read() as tx:
        live, busy = workers.live_workers(tx), workers.running_on(tx)
        views = [_view(tx, worker, busy) for worker in live if worker.id > (after or "")]
    return Page(data=views[:limit], has_more=len(views) > limit)


@router.post("/{worker_id}/drain")
def drain_worker(
    worker_id: WorkerId,
    service: TheService,
    _: Admin,
    notify: Notify,
    now: Annotated[
        bool, Query(description="Have its jobs checkpoint and queue again, rather than finish.")
    ] = False,
) -> WorkerView:
    """Start no more jobs on a worker, until it is resumed or restarted. It still makes plans."""
    with service.database.write() as tx:
        worker = workers.find_worker(tx, worker_id)
        workers.drain(tx, worker, now=now)
        view = _view(tx, worker, workers.running_on(tx))
    notify()
    return view


@router.post("/{worker_id}/resume")
def resume_worker(worker_id: WorkerId, service: TheService, _: Admin, notify: Notify) -> WorkerView:
    """Let a drained worker start jobs again."""
    with service.database.write() as tx:
        worker = workers.find_worker(tx, worker_id)
        worker.is_draining = False
        view = _view(tx, worker, workers.running_on(tx))
    notify()
    return view


def _view(tx: Transaction, worker: Worker, busy: dict[DeviceId, list[str]]) -> WorkerView:
    devices = []
    for device in workers.devices_of(worker):
        jobs = busy.get((worker.id, device.id), [])
        others = (worker.others_bytes or {}).get(device.id, 0)
        devices.append(
            DeviceView(
                **dict(device), job_id=next(iter(jobs), None), job_ids=jobs, others_bytes=others
            )
        )
    reservation = tx.get(StoredChatReservation, worker.id)
    return WorkerView(
        id=worker.id,
        hostname=worker.hostname,
        is_draining=worker.is_draining,
        chat=ChatMemory(device=reservation.device, memory_bytes=reservation.memory_bytes)
        if reservation
        else None,
        devices=devices,
        started_at=int(worker.started_at),
    )
