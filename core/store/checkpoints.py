"""Which checkpoints a job has, and which it keeps."""

from functools import partial

from sqlalchemy import select

from core.folders import remove
from core.spec.protocol import CheckpointSaved
from core.store import dependencies, states
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import Attempt, Checkpoint, Job, new_id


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


def _prune(tx: Transaction, storage: Storage, job: Job, step: int, keep: int) -> None:
    needed = dependencies.needed_checkpoints(tx, job.id)
    # Any beyond this step are damaged, and must not push out the good ones.
    for checkpoint in [c for c in newest_first(tx, job.id) if c.step <= step][keep:]:
        if checkpoint.tag is None and checkpoint.id not in needed:
            tx.delete(checkpoint)
            tx.after_commit(partial(remove, storage.home / checkpoint.path))
