"""Records, tags, prunes and deletes a job's checkpoints."""

from functools import partial

from sqlalchemy import select

from core.errors import TuneryError
from core.folders import remove
from core.protocol.tasks import CheckpointSaved, Manifest
from core.spec.job import TrainingSpec
from core.spec.stored import from_stored
from core.store import deleting, dependencies, protection, states, usage
from core.store.database import Transaction
from core.store.policy import current_policy
from core.store.storage import Storage
from core.store.tables import Alias, Attempt, Checkpoint, Dependency, Job, new_id


def newest_first(tx: Transaction, job_id: str) -> list[Checkpoint]:
    of_job = select(Checkpoint).where(Checkpoint.job_id == job_id)
    return list(tx.scalars(of_job.order_by(Checkpoint.step.desc())))


def register(
    tx: Transaction, storage: Storage, job: Job, saved: CheckpointSaved, keep: int
) -> None:
    """Records a checkpoint that training has saved, and prunes older ones down to `keep`."""
    checkpoint = next((c for c in newest_first(tx, job.id) if c.step == saved.step), None)
    path = storage.relative(saved.folder)
    if checkpoint is None:
        checkpoint = Checkpoint(id=new_id("ckpt"), job_id=job.id, step=saved.step)
        tx.add(checkpoint)
    elif checkpoint.path != path:  # the step was retrained after its checkpoint was damaged
        tx.after_commit(partial(remove, storage.home / checkpoint.path))
    checkpoint.path, checkpoint.manifest = path, saved.manifest.model_dump()
    checkpoint.created_at = tx.now
    tx.get_one(Attempt, (job.id, job.attempt)).made_progress = True
    is_best = saved.best_step == saved.step
    message = f"Saved a checkpoint at step {saved.step}{', the best so far' * is_best}."
    states.add_event(tx, job, "checkpoint", message, id=checkpoint.id, step=saved.step)
    # Keep the earlier best too: a resume from the previous checkpoint needs it, if this one turns
    # out to be damaged.
    earlier_best = job.progress.get("best_step") if keep > 1 else None
    states.set_progress(job, best_step=saved.best_step)
    if saved.ends_early:
        states.set_progress(job, total_steps=saved.step)
    prune(tx, storage, job, keep, up_to=saved.step, spared=earlier_best)
    usage.recount_bytes(tx, job)


def result_step(job: Job) -> int | None:
    """Returns the step of the checkpoint that the job's exports are made from."""
    return job.progress.get("best_step") or job.progress["total_steps"]


def prune(
    tx: Transaction,
    storage: Storage,
    job: Job,
    keep: int,
    up_to: int,
    spared: int | None = None,
) -> None:
    """Drops all but the newest `keep` checkpoints, counting those up to step `up_to`.

    It also keeps the best, the one at step `spared`, those of `training.keep_epochs`, and any that
    is tagged or that an alias or another job names.
    """
    needed = dependencies.needed_checkpoints(tx, job.id)
    # Checkpoints after `up_to` are damaged, and must not push out the good ones.
    sound = [c for c in newest_first(tx, job.id) if c.step <= up_to]
    kept_steps = {job.progress.get("best_step"), spared, *(c.step for c in of_epochs(job, sound))}
    for checkpoint in sound[keep:]:
        is_spared = checkpoint.step in kept_steps
        if checkpoint.tag is None and checkpoint.id not in needed and not is_spared:
            drop(tx, storage, checkpoint)


def of_epochs(job: Job, newest: list[Checkpoint]) -> list[Checkpoint]:
    """Returns the end-of-epoch checkpoints that `training.keep_epochs` keeps."""
    plan = job.plan.result
    if not plan or not plan["spec"]["training"].get("keep_epochs"):
        return []
    training = from_stored(TrainingSpec, plan["spec"]["training"])
    every = training.epoch_steps(plan["rows"]["train"])
    return [each for each in newest if each.step % every == 0][: training.keep_epochs]


def tag(tx: Transaction, job: Job, checkpoint: Checkpoint, name: str | None) -> None:
    """Sets or removes a checkpoint's tag, which protects it from pruning.

    An unfinished job then keeps one more checkpoint than planned, so the storage limit is checked.
    """
    is_new = name is not None and checkpoint.tag is None
    if is_new and job.status not in states.ENDED:
        size = Manifest.model_validate(checkpoint.manifest).total_bytes
        usage.check_can_store(tx, job.owner, size, "Keeping the checkpoint")
    checkpoint.tag = name


def delete(tx: Transaction, storage: Storage, job: Job, checkpoint: Checkpoint) -> None:
    if job.status not in states.ENDED:
        message = f"The job is {job.status}, and may have to resume from this. Let it end first."
        raise TuneryError(message, code="conflict")
    needs_it = Dependency.checkpoint_id == checkpoint.id
    names_it = Alias.checkpoint_id == checkpoint.id
    if checkpoint.step == result_step(job):
        needs_it |= Dependency.checkpoint_id.is_(None)
        names_it |= Alias.checkpoint_id.is_(None)
    deleting.check_aliases(tx, job, names_it)
    given_up = deleting.check_dependents(tx, job, needs_it)
    storage.discard(tx, storage.home / checkpoint.path)
    deleting.detach(tx, given_up, checkpoint.id)
    drop(tx, storage, checkpoint)
    usage.recount_bytes(tx, job)


def expire(tx: Transaction, storage: Storage, most: int = 200) -> None:
    """Drops the checkpoints of jobs that ended long ago, except the protected ones."""
    days = current_policy(tx).checkpoint_expiry_days
    if days is None:
        return
    is_old = Job.finished_at <= tx.now - days * 24 * 3600
    expired = select(Checkpoint, Job).join(Job).where(is_old, ~protection.is_protected_checkpoint())
    for checkpoint, job in tx.execute(expired.limit(most)).all():
        drop(tx, storage, checkpoint)
        usage.recount_bytes(tx, job)
        message = f"The checkpoint at step {checkpoint.step} expired, after {days:g} days."
        states.add_event(tx, job, "checkpoint_expired", message, step=checkpoint.step)


def drop(tx: Transaction, storage: Storage, checkpoint: Checkpoint) -> None:
    tx.delete(checkpoint)
    tx.after_commit(partial(remove, storage.home / checkpoint.path))
