"""Plan requests: asked for, claimed under a lease, and answered."""

from sqlalchemy import select

from core.store import dependencies, references, states
from core.store.database import Transaction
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


def next_pending(tx: Transaction) -> PlanRequest | None:
    """A plan alone goes first: someone is waiting on the line for it."""
    pending = select(PlanRequest).where(
        PlanRequest.status == "pending", dependencies.can_be_planned()
    )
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


def record(tx: Transaction, plan: PlanRequest, result: Json, *, is_provisional: bool) -> None:
    """Shows the plan while the weights still download."""
    plan.result = result
    if job := job_of(tx, plan):
        plan.prepared_attempt, plan.is_provisional = plan.attempt, is_provisional
        job.needs = result["device"]
        states.set_progress(job, stage="downloading", total_steps=result["steps"])


def succeed(tx: Transaction, plan: PlanRequest) -> None:
    plan.status, plan.lease_expires_at = "succeeded", None
    states.forget_needs_of_lone(tx, plan)
    if (job := job_of(tx, plan)) and plan.result:
        if plan.is_provisional:
            states.wait(tx, job, sorted(name for name, _ in dependencies.unfinished(tx, plan)))
            return
        for warning in plan.result["warnings"]:
            states.add_event(tx, job, "plan_warning", warning, "warn")
        states.enqueue(tx, job)


def fail(tx: Transaction, plan: PlanRequest, error: Json) -> None:
    states.close_plan(tx, plan, error)
    plan.prepared_attempt = None
    if job := job_of(tx, plan):
        states.fail(tx, job, error)


def release(plan: PlanRequest) -> None:
    plan.status, plan.lease_expires_at = "pending", None
