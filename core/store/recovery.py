"""Requeues work whose worker or process was lost, and retries jobs that ran out of memory."""

import copy
from dataclasses import dataclass

from sqlalchemy import delete, select

from core.store import plans, presence, states, workers
from core.store.database import Transaction
from core.store.policy import current_policy
from core.store.storage import Storage
from core.store.tables import Attempt, Job, Json, PlanRequest, Worker

KEEP_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Fault:
    """A failure that may not happen again, so the work is retried."""

    code: str
    what: str
    fix: str


WORKER_LOST = Fault(
    "worker_lost",
    "Its worker was lost.",
    "Look in the worker's log for why it dies (often for want of memory)",
)


def expired(tx: Transaction) -> list[Job | PlanRequest]:
    found: list[Job | PlanRequest] = []
    for table in (Job, PlanRequest):
        lapsed = (table.status == "running") & (table.lease_expires_at < tx.now)
        found += tx.scalars(select(table).where(lapsed))
    return found


def dead_workers(tx: Transaction, storage: Storage) -> list[Worker]:
    live = workers.live_workers(tx)
    return [worker for worker in live if presence.has_died(storage.worker_lock(worker.id))]


def reap(tx: Transaction, storage: Storage) -> list[str]:
    """Takes back the work of dead workers and expired leases, and returns its ids."""
    lost = expired(tx)
    for worker in dead_workers(tx, storage):
        worker.alive_until = tx.now
        its_plans = select(PlanRequest).filter_by(status="running", worker_id=worker.id)
        held: list[Job | PlanRequest] = [*workers.jobs_of(tx, worker.id), *tx.scalars(its_plans)]
        lost += [work for work in held if work not in lost]
    for work in lost:
        if work.status == "running":  # unless it has just failed with its parent
            take_back(tx, work)
    return [work.id for work in lost]


def take_back(tx: Transaction, work: Job | PlanRequest, fault: Fault = WORKER_LOST) -> None:
    """Requeues a job or a plan after a fault, or fails it after `max_failures` of them.

    An attempt that saved a checkpoint does not count as a failure.
    """
    most = current_policy(tx).max_failures
    error = {
        "message": f"{fault.what} That makes {most} failures with no progress in between. "
        f"{fault.fix}, then retry.",
        "code": fault.code,
        "param": None,
    }
    if isinstance(work, PlanRequest):
        work.lost_attempts += 1
        plans.fail(tx, work, error) if work.lost_attempts >= most else plans.release(work)
        return
    work.failures += not tx.get_one(Attempt, (work.id, work.attempt)).made_progress
    if work.failures >= most:
        states.fail(tx, work, error)
    else:
        states.requeue(tx, work, fault.code, fault.what, "warn")


def retry_in_less_memory(tx: Transaction, job: Job) -> bool:
    """Requeues a job with settings that need less memory. Returns False if there are none left.

    The batches stay the same, and so do the gradients.
    """
    assert job.plan.result
    plan, changes = copy.deepcopy(job.plan.result), []
    is_training = job.progress["stage"] in ("loading", "training")
    settings = _smaller(plan) if is_training else {}
    changes += [f"training.{name} {str(value).lower()}" for name, value in settings.items()]
    is_sampling = is_training or job.progress["stage"] == "predicting"
    if is_sampling and (plan.get("sampled_at_once") or 0) > 1:
        plan["sampled_at_once"] //= 2
        changes.append(f"answers sampled {plan['sampled_at_once']} at a time")
    if not job.runs_alone and _shared_a_device(tx, job):
        job.runs_alone = True
        changes.append("a device to itself")
    if not changes:
        return False
    plan["spec"]["training"] |= settings
    job.plan.result = plan
    message = f"Trying again with {' and '.join(changes)}, at the same batch size and data order."
    states.add_event(tx, job, "out_of_memory", message, "warn", alone=job.runs_alone, **settings)
    states.requeue(tx, job, "out_of_memory", "It ran out of memory.", "warn")
    return True


def _smaller(plan: Json) -> Json:
    training = plan["spec"]["training"]
    if not plan["steps"] or plan.get("prediction"):
        return {}
    longest = max(min(plan["lengths"]["max"], training["max_length"]), 1)
    if training["micro_batch_tokens"] > longest:
        return {"micro_batch_tokens": max(training["micro_batch_tokens"] // 2, longest)}
    if training["activation_checkpointing"] is not True:
        return {"activation_checkpointing": True}
    can_offload = plan["device"]["kind"] == "cuda"
    is_offloading = training.get("activation_offloading") is True
    return {"activation_offloading": True} if can_offload and not is_offloading else {}


def _shared_a_device(tx: Transaction, job: Job) -> bool:
    own = tx.get_one(Attempt, (job.id, job.attempt))
    meanwhile = Attempt.ended_at.is_(None) | (Attempt.ended_at > own.started_at)
    others = select(Attempt).where(meanwhile, Attempt.worker_id == own.worker_id)
    used = {d["id"] for other in tx.scalars(others) if other is not own for d in other.devices}
    return any(device["id"] in used for device in own.devices)


def forget_old(tx: Transaction, storage: Storage) -> None:
    """Deletes plans without a job, and workers that are gone, after a day."""
    old = tx.now - KEEP_SECONDS
    tx.execute(
        delete(PlanRequest).where(PlanRequest.job_id.is_(None), PlanRequest.created_at < old)
    )
    tx.after_commit(storage.forget_kept_plans)
    for worker in tx.scalars(select(Worker).where(Worker.alive_until < old)):
        tx.delete(worker)
        storage.worker_lock(worker.id).unlink(missing_ok=True)
