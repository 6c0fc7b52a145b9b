"""Shares the workers' planning slots among users: whose plan is next, and how many may wait."""

from sqlalchemy import ColumnElement, func, select

from core.errors import TuneryError
from core.store import dependencies
from core.store.database import Transaction
from core.store.policy import current_policy
from core.store.tables import PlanRequest, User

OPEN = ("pending", "running")
PLANS_AT_ONCE = 4  # on each worker


def holds_a_slot() -> ColumnElement[bool]:
    """Returns the SQL condition that a plan is being made. Downloading weights takes no slot."""
    is_downloading = func.coalesce(PlanRequest.prepared_attempt, 0) == PlanRequest.attempt
    return (PlanRequest.status == "running") & ~is_downloading


def next_pending(tx: Transaction, worker_id: str | None = None) -> PlanRequest | None:
    """Returns the plan whose turn it is. A worker keeps its last slot for a user who has none."""
    is_ready = (PlanRequest.status == "pending") & dependencies.can_be_planned()
    owners = set(tx.scalars(select(PlanRequest.owner_id).where(is_ready).distinct()))
    if not owners:
        return None
    slots = tx.execute(select(PlanRequest.owner_id, PlanRequest.worker_id).where(holds_a_slot()))
    held = slots.all()
    here = [owner for owner, worker in held if worker == worker_id]
    if len(here) >= PLANS_AT_ONCE - 1:
        owners.difference_update(here)
    # A user's plans without a job go first, because the caller is waiting for the response.
    own_order = (PlanRequest.job_id.is_not(None), PlanRequest.created_at)
    first = select(PlanRequest).where(is_ready).order_by(*own_order).limit(1)
    firsts = [tx.scalar(first.where(PlanRequest.owner_id == owner)) for owner in sorted(owners)]

    def turn(plan: PlanRequest) -> tuple[int, float, float]:
        in_the_making = sum(owner == plan.owner_id for owner, _ in held)
        return in_the_making, _last_turn(tx, plan.owner_id), plan.created_at

    return min(filter(None, firsts), key=turn, default=None)


def _last_turn(tx: Transaction, owner_id: str) -> float:
    latest = select(func.max(PlanRequest.started_at)).where(PlanRequest.owner_id == owner_id)
    return tx.scalar(latest) or 0


def check_can_ask(tx: Transaction, user: User) -> None:
    """Raises if the user has too many open plans without a job. `max_queued_jobs` caps the rest."""
    most = current_policy(tx).max_open_plans
    own = (PlanRequest.owner_id == user.id) & PlanRequest.job_id.is_(None)
    if (tx.scalar(select(func.count()).where(own, PlanRequest.status.in_(OPEN))) or 0) >= most:
        raise TuneryError(
            f"{user.name} has as many plans waiting as TUNERY_MAX_OPEN_PLANS allows ({most}). Wait "
            "for one to finish, or cancel one: `tunery plans` lists them.",
            code="limit_reached",
        )
