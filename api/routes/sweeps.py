"""The routes of sweeps."""

from fastapi import APIRouter
from sqlalchemy import select

from api.http.dependencies import Caller, Notify, SweepId, TheService
from api.http.paging import After, Limit, newest_first
from api.routes.jobs import IdempotencyKey
from api.schemas.examples import SweepBody
from api.schemas.jobs import Page
from api.schemas.sweeps import SweepView
from api.views.sweeps import sweep_view
from core.store import sweeps
from core.store.accounts import find, find_own
from core.store.tables import Sweep

router = APIRouter(prefix="/sweeps", tags=["Sweeps"])


@router.post("")
def submit_sweep(
    request: SweepBody,
    service: TheService,
    user: Caller,
    notify: Notify,
    idempotency_key: IdempotencyKey = None,
) -> SweepView:
    """Submit a job for each combination of the grid's values. They train in rounds, and the worse
    half stops after each. Only the winner is exported."""
    with service.database.write() as tx:
        view = sweep_view(tx, sweeps.submit(tx, user, request, idempotency_key))
    notify()
    return view


@router.get("")
def list_sweeps(
    service: TheService, user: Caller, after: After = None, limit: Limit = 20
) -> Page[SweepView]:
    """List the caller's sweeps, newest first. A sweep is deleted with the last of its jobs."""
    with service.database.read() as tx:
        rows, has_more = newest_first(tx, user, Sweep, [select(Sweep)], after, limit)
        return Page(data=[sweep_view(tx, row) for row in rows], has_more=has_more)


@router.get("/{sweep_id}")
def get_sweep(sweep_id: SweepId, service: TheService, user: Caller) -> SweepView:
    """Get one sweep, with its status, its trials from best to worst, and its winner."""
    with service.database.read() as tx:
        return sweep_view(tx, find(tx, user, Sweep, sweep_id))


@router.post("/{sweep_id}/cancel")
def cancel_sweep(sweep_id: SweepId, service: TheService, user: Caller, notify: Notify) -> SweepView:
    """End a sweep, and cancel its trials. Their checkpoints stay."""
    with service.database.write() as tx:
        sweep = find_own(tx, user, Sweep, sweep_id)
        sweeps.cancel(tx, sweep)
        view = sweep_view(tx, sweep)
    notify()
    return view
