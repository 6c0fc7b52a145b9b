"""Copying what a job's process reports into SQL."""

from sqlalchemy import delete, select

from core.spec.protocol import (
    CheckpointSaved,
    HeldOutMeasured,
    Note,
    StepDone,
    TrainingStarted,
    Update,
)
from core.store import checkpoints
from core.store.database import Transaction
from core.store.states import add_event, set_progress
from core.store.storage import Storage
from core.store.tables import Event, Job, Metric

PROGRESS_EVENT_SECONDS = 5


def record(tx: Transaction, storage: Storage, job: Job, update: Update, keep_last: int) -> None:
    match update:
        case Note():
            add_event(tx, job, update.type, update.message, update.level, **update.data)
        case TrainingStarted(step=step):
            # Steps past the checkpoint are about to be trained, and reported, again.
            tx.execute(delete(Metric).where(Metric.job_id == job.id, Metric.step > step))
            set_progress(job, stage="training", step=step)
            if step:
                add_event(tx, job, "resumed", f"Resumed from step {step}.", step=step)
        case StepDone():
            _record_step(tx, job, update)
        case HeldOutMeasured(step=step, loss=loss):
            if metric := tx.get(Metric, (job.id, step)):
                metric.values = metric.values | {"eval_loss": loss}
            set_progress(job, eval_loss=loss)
            message = f"Held-out loss at step {step}: {_shown(loss)}."
            add_event(tx, job, "held_out", message, step=step, eval_loss=loss)
        case CheckpointSaved():
            checkpoints.register(tx, storage, job, update, keep_last)


def _record_step(tx: Transaction, job: Job, done: StepDone) -> None:
    tx.merge(Metric(job_id=job.id, step=done.step, values=done.metrics))
    loss = done.metrics["loss"]
    set_progress(
        job,
        step=done.step,
        loss=loss,
        tokens_per_second=done.metrics["tokens_per_second"],
        seconds_left=done.seconds_left,
    )
    said = select(Event.created_at).where(Event.job_id == job.id, Event.type == "progress")
    last_said = tx.scalar(said.order_by(Event.number.desc()).limit(1)) or 0
    total = job.progress["total_steps"]
    if tx.now - last_said >= PROGRESS_EVENT_SECONDS or done.step == total:
        message = f"Step {done.step} of {total}: loss {_shown(loss)}."
        add_event(tx, job, "progress", message, **job.progress)


def _shown(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"
