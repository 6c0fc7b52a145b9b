"""Workers."""

from fastapi import APIRouter

from api.dependencies import Caller, TheService
from api.paging import After, LongLimit
from api.schemas import DeviceView, Page, WorkerView
from core.store import workers

router = APIRouter(tags=["Operations"])


@router.get("/workers")
def list_workers(
    service: TheService, _: Caller, after: After = None, limit: LongLimit = 100
) -> Page[WorkerView]:
    """The live workers, and what runs on their devices."""
    with service.database.read() as tx:
        live, busy = workers.live_workers(tx), workers.running_on(tx)
    views = [
        WorkerView(
            id=worker.id,
            hostname=worker.hostname,
            devices=[
                DeviceView(**d, job_id=busy.get((worker.id, d["id"]))) for d in worker.devices
            ],
            started_at=int(worker.started_at),
        )
        for worker in live
        if worker.id > (after or "")
    ]
    return Page(data=views[:limit], has_more=len(views) > limit)
