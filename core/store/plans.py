"""Plan requests: asked for, claimed under a lease, and answered."""

from sqlalchemy import select

from core.store import states
from core.store.database import Transaction
from core.store.tables import Job, Json, PlanRequest, User, new_id

OPEN = ("pending", "running")


def request(
    tx: Transaction, user: User, stage: str, spec: Json, job_id: str | None = None
) -> PlanRequest:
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
    return plan


def next_pending(tx: Transaction) -> PlanRequest | None:
    """A plan alone goes first: someone is waiting on the line for it."""
    pending = select(PlanRequest).where(PlanRequest.status == "pending")
    order = (PlanRequest.job_id.is_not(None), PlanRequest.created_at)
    return tx.scalar(pending.order_by(*order).limit(1))


def claim(tx: Transaction, lease_seconds: float) -> PlanRequest | None:
    plan = next_pending(tx)
    if plan:
        plan.status, plan.lease_expires_at = "running", tx.now + lease_seconds
        plan.attempt += 1
        if job := job_of(tx, plan):
            states.set_progress(job, stage="planning")
    return plan


def job_of(tx: Transaction, plan: PlanRequest) -> Job | None:
    return tx.scalar(select(Job).where(Job.id == plan.job_id)) if plan.job_id else None


def record(tx: Transaction, plan: PlanRequest, result: Json) -> None:
    """Shows the plan while the weights still download."""
    plan.result = result
    if job := job_of(tx, plan):
        job.needs = result["device"]
        states.set_progress(job, stage="downloading", total_steps=result["steps"])


def succeed(tx: Transaction, plan: PlanRequest) -> None:
    plan.status, plan.lease_expires_at = "succeeded", None
    if (job := job_of(tx, plan)) and plan.result:
        for warning in plan.result["warnings"]:
            states.add_event(tx, job, "plan_warning", warning, "warn")
        states.enqueue(tx, job)


def fail(tx: Transaction, plan: PlanRequest, error: Json) -> None:
    plan.status, plan.lease_expires_at, plan.error = "failed", None, error
    if job := job_of(tx, plan):
        states.fail(tx, job, error)


def release(plan: PlanRequest) -> None:
    plan.status, plan.lease_expires_at = "pending", None
