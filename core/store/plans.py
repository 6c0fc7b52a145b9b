"""Plan requests: asked for, claimed under a lease, and answered."""

from sqlalchemy import func, select
from sqlalchemy.orm import aliased

from core.store import dependencies, references, states, usage
from core.store.database import Transaction
from core.store.durations import pace_of
from core.store.states import job_of
from core.store.tables import Json, PlanRequest, User, new_id

OPEN = ("pending", "running")


def request(
    tx: Transaction, user: User, stage: str, spec: Json, job_id: str | None = None
) -> PlanRequest:
    needs = references.check(tx, user, spec, can_wait=stage == "plan")
    plan = PlanRequest(
        id=new_id("plan"),
        owner_id=user.id,
        job_id=job_id,
        stage=stage,
        status="pending",
        spec=spec,
        created_at=tx.now,
    )
    tx.add(plan)
    tx.flush()
    for dependency in needs:
        dependency.plan_id = plan.id
        tx.add(dependency)
    return plan


def reopen(tx: Transaction, plan: PlanRequest) -> None:
    """For a job that is retried, and had no final plan."""
    references.check(tx, tx.get_one(User, plan.owner_id), plan.spec, can_wait=True)
    plan.status, plan.error, plan.lost_attempts = "pending", None, 0
    plan.result = plan.prepared_attempt = None


def next_pending(tx: Transaction) -> PlanRequest | None:
    """A plan alone goes first: someone is waiting on the line for it. Then the user who has the
    fewest in the making, so that one person's fifty do not hold up another's first."""
    others = aliased(PlanRequest)
    in_the_making = select(func.count()).where(
        others.status == "running", others.owner_id == PlanRequest.owner_id
    )
    pending = select(PlanRequest).where(
        PlanRequest.status == "pending", dependencies.can_be_planned()
    )
    order = (
        PlanRequest.job_id.is_not(None),
        in_the_making.scalar_subquery(),
        PlanRequest.created_at,
    )
    return tx.scalar(pending.order_by(*order).limit(1))


def claim(tx: Transaction, worker_id: str, lease_seconds: float) -> PlanRequest | None:
    plan = next_pending(tx)
    if plan:
        plan.status, plan.lease_expires_at = "running", tx.now + lease_seconds
        plan.attempt, plan.worker_id = plan.attempt + 1, worker_id
        if job := job_of(tx, plan):
            states.set_progress(job, stage="planning")
    return plan


def record(
    tx: Transaction, plan: PlanRequest, result: Json, prepared_bytes: int, *, is_provisional: bool
) -> None:
    """Shows the plan while the weights still download."""
    plan.result, job = result, job_of(tx, plan)
    if job:
        job.disk_bytes = job.stored_bytes = 0  # an earlier plan's give way to this one's
    if plan.stage == "plan":
        owner = tx.get_one(User, plan.owner_id)
        usage.check_devices(tx, owner, result["device"]["count"])
        usage.check_can_store(tx, owner, result["disk_bytes"] + prepared_bytes, "The job")
    if job:
        plan.prepared_attempt, plan.is_provisional = plan.attempt, is_provisional
        plan.prepared_bytes = job.stored_bytes = prepared_bytes
        job.needs, job.pace = result["device"], pace_of(result)
        job.disk_bytes = result["disk_bytes"] + prepared_bytes
        states.set_progress(job, stage="downloading", total_steps=result["steps"])


def succeed(tx: Transaction, plan: PlanRequest) -> None:
    plan.status, plan.lease_expires_at = "succeeded", None
    states.forget_needs_of_lone(tx, plan)
    if (job := job_of(tx, plan)) and plan.result:
        for warning in [] if plan.is_provisional else plan.result["warnings"]:
            states.add_event(tx, job, "plan_warning", warning, "warn")
        states.follow_plan(tx, job)


def fail(tx: Transaction, plan: PlanRequest, error: Json) -> None:
    states.close_plan(tx, plan, error)
    plan.prepared_attempt, plan.prepared_bytes = None, 0
    if job := job_of(tx, plan):
        states.fail(tx, job, error)
        usage.recount_bytes(tx, job)


def release(plan: PlanRequest) -> None:
    plan.status, plan.lease_expires_at = "pending", None
