"""Creates plan requests, leases them to workers, and records their results."""

from pydantic import ValidationError
from sqlalchemy import select

from core.errors import TuneryError
from core.spec.plan import Plan
from core.store import references, states, usage
from core.store.database import Transaction
from core.store.durations import pace_of, with_corrected_estimate
from core.store.plan_turns import OPEN, check_can_ask, holds_a_slot, next_pending
from core.store.policy import current_policy
from core.store.states import job_of
from core.store.tables import Json, PlanRequest, User, new_id


def request(
    tx: Transaction, user: User, stage: str, spec: Json, job_id: str | None = None
) -> PlanRequest:
    if job_id is None:
        check_can_ask(tx, user)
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
    """Makes a plan request pending again, for a retried job that had no final plan."""
    references.check(tx, tx.get_one(User, plan.owner_id), plan.spec, can_wait=True)
    plan.status, plan.error, plan.lost_attempts = "pending", None, 0
    plan.result = plan.prepared_attempt = None


def claim(tx: Transaction, worker_id: str, lease_seconds: float) -> PlanRequest | None:
    plan = next_pending(tx, worker_id)
    if plan:
        plan.status, plan.lease_expires_at = "running", tx.now + lease_seconds
        plan.attempt, plan.worker_id, plan.started_at = plan.attempt + 1, worker_id, tx.now
        if job := job_of(tx, plan):
            states.set_progress(job, stage="planning")
    return plan


def check_result(result: Json) -> None:
    """Raises if a plan has resolved a setting to a value that a spec may not have."""
    try:
        Plan.model_validate(result)
    except ValidationError as error:
        [problem, *_] = error.errors()
        path = [str(part) for part in problem["loc"]]
        if path[:1] != ["spec"]:
            raise
        param = ".".join(filter(None, [*path[1:], problem.get("ctx", {}).get("field")]))
        raise TuneryError(
            f"The plan worked out {param}, and the value is not allowed: "
            f"{problem['msg'].rstrip('.')}. Give it yourself in the spec.",
            code="invalid_value",
            param=param,
        ) from error


def record(
    tx: Transaction, plan: PlanRequest, result: Json, prepared_bytes: int, *, is_provisional: bool
) -> None:
    """Stores a plan's result and checks the owner's limits.

    This comes before `succeed`, so that users can read the plan while the weights download.
    """
    job = job_of(tx, plan)
    plan.result = with_corrected_estimate(tx, result) if plan.stage == "plan" else result
    if job:
        # so that an earlier plan's figures are not counted too
        job.disk_bytes = job.stored_bytes = 0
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
    states.drop_dependencies_if_no_job(tx, plan)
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


def cancel(tx: Transaction, plan: PlanRequest) -> None:
    """Cancels a plan that has no job. Its worker finds the lease gone, and ends the process."""
    if plan.job_id:
        message = f"This is the plan of {plan.job_id}. Cancel that job instead."
        raise TuneryError(message, code="conflict")
    if plan.status in OPEN:
        fail(tx, plan, {"message": "The plan was cancelled.", "code": "cancelled", "param": None})
    elif (plan.error or {}).get("code") != "cancelled":
        raise TuneryError(f"The plan has already {plan.status}.", code="conflict")


def fail_overdue(tx: Transaction, worker_id: str) -> None:
    """Fails the worker's plans that are past their deadline. Downloading has no deadline."""
    policy = current_policy(tx)
    for plan in _in_the_making(tx, worker_id):
        setting = "max_job_plan_seconds" if plan.job_id else "max_plan_seconds"
        most = getattr(policy, setting)
        # An earlier plan in this loop may have failed this one, which depends on it.
        if plan.status == "running" and plan.started_at and tx.now - plan.started_at > most:
            message = (
                f"The plan was not ready after {most:g} s (TUNERY_{setting.upper()}). Use less "
                "data, or ask an admin to raise the limit."
            )
            fail(tx, plan, {"message": message, "code": "time_limit", "param": None})


def shift_starts(tx: Transaction, worker_id: str, seconds: float) -> None:
    """Shifts the start times of a worker's plans, so that a clock jump is not counted."""
    for plan in _in_the_making(tx, worker_id):
        plan.started_at = min((plan.started_at or tx.now) + seconds, tx.now)


def _in_the_making(tx: Transaction, worker_id: str) -> list[PlanRequest]:
    own = select(PlanRequest).where(holds_a_slot(), PlanRequest.worker_id == worker_id)
    return list(tx.scalars(own))


def release(plan: PlanRequest) -> None:
    plan.status, plan.lease_expires_at = "pending", None
