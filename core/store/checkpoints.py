"""Which checkpoints a job has, and which it keeps."""

from functools import partial

from sqlalchemy import exists, select

from core.errors import TuneryError
from core.folders import remove
from core.spec.protocol import CheckpointSaved
from core.store import dependencies, states, usage
from core.store.database import Transaction
from core.store.policy import current_policy
from core.store.storage import Storage
from core.store.tables import Attempt, Checkpoint, Dependency, Job, new_id


def newest_first(tx: Transaction, job_id: str) -> list[Checkpoint]:
    of_job = select(Checkpoint).where(Checkpoint.job_id == job_id)
    return list(tx.scalars(of_job.order_by(Checkpoint.step.desc())))


def register(
    tx: Transaction, storage: Storage, job: Job, saved: CheckpointSaved, keep: int
) -> None:
    checkpoint = next((c for c in newest_first(tx, job.id) if c.step == saved.step), None)
    path = storage.relative(saved.folder)
    if checkpoint is None:
        checkpoint = Checkpoint(id=new_id("ckpt"), job_id=job.id, step=saved.step)
        tx.add(checkpoint)
    elif checkpoint.path != path:  # the step was trained again, past a damaged checkpoint
        tx.after_commit(partial(remove, storage.home / checkpoint.path))
    checkpoint.path, checkpoint.manifest = path, saved.manifest.model_dump()
    checkpoint.created_at = tx.now
    tx.get_one(Attempt, (job.id, job.attempt)).made_progress = True
    message = f"Saved a checkpoint at step {saved.step}."
    states.add_event(tx, job, "checkpoint", message, id=checkpoint.id, step=saved.step)
    _prune(tx, storage, job, saved.step, keep)
    usage.recount_bytes(tx, job)


def _prune(tx: Transaction, storage: Storage, job: Job, step: int, keep: int) -> None:
    needed = dependencies.needed_checkpoints(tx, job.id)
    # Any beyond this step are damaged, and must not push out the good ones.
    for checkpoint in [c for c in newest_first(tx, job.id) if c.step <= step][keep:]:
        if checkpoint.tag is None and checkpoint.id not in needed:
            _drop(tx, storage, checkpoint)


def delete(tx: Transaction, storage: Storage, job: Job, checkpoint: Checkpoint) -> None:
    if job.status not in states.ENDED:
        message = f"The job is {job.status}, and may have to resume from this. Let it end first."
        raise TuneryError(message, code="conflict")
    if _is_needed(tx, job, checkpoint):
        message = f"{dependencies.a_dependent(tx, job.id)} may need this. Delete that one first."
        raise TuneryError(message, code="conflict")
    _drop(tx, storage, checkpoint)
    usage.recount_bytes(tx, job)


def expire(tx: Transaction, storage: Storage, most: int = 200) -> None:
    """Drops the untagged checkpoints of jobs that ended long ago, unless another job needs them."""
    days = current_policy(tx).checkpoint_expiry_days
    if days is None:
        return
    named = Dependency.checkpoint_id.is_(None) | (Dependency.checkpoint_id == Checkpoint.id)
    is_needed = exists().where(Dependency.needed_id == Job.id, named)
    is_old = Checkpoint.tag.is_(None) & (Job.finished_at <= tx.now - days * 24 * 3600)
    expired = select(Checkpoint, Job).join(Job).where(is_old, ~is_needed).limit(most)
    for checkpoint, job in tx.execute(expired).all():
        _drop(tx, storage, checkpoint)
        usage.recount_bytes(tx, job)
        message = f"The checkpoint at step {checkpoint.step} expired, after {days:g} days."
        states.add_event(tx, job, "checkpoint_expired", message, step=checkpoint.step)


def _is_needed(tx: Transaction, job: Job, checkpoint: Checkpoint) -> bool:
    needed = dependencies.needed_checkpoints(tx, job.id)
    is_result = checkpoint.step == job.progress["total_steps"]
    return checkpoint.id in needed or (is_result and None in needed)


def _drop(tx: Transaction, storage: Storage, checkpoint: Checkpoint) -> None:
    tx.delete(checkpoint)
    tx.after_commit(partial(remove, storage.home / checkpoint.path))
