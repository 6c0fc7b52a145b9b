"""Copying what a job's process reports into SQL."""

from sqlalchemy import delete, select

from core.protocol.grading import CODE_HASH
from core.protocol.tasks import (
    CheckpointSaved,
    HeldOutMeasured,
    Note,
    RowsAnswered,
    StepDone,
    TrainingStarted,
    Update,
)
from core.store import checkpoints, code_hashes, sweeps
from core.store.database import Transaction
from core.store.states import add_event, set_progress
from core.store.storage import Storage
from core.store.tables import Attempt, Event, Job, Json, Metric, Sample

PROGRESS_EVENT_SECONDS = 5
_SAID_ONCE = {"loose_reference", "slow_grader"}  # every stage and attempt reports these again


def record(tx: Transaction, storage: Storage, job: Job, update: Update, keep_last: int) -> None:
    match update:
        case Note(type=kind) if kind in _SAID_ONCE and _has_event(tx, job, kind):
            pass
        case Note(type=kind) if kind == CODE_HASH:
            code_hashes.record(tx, job, update.data["name"], update.data["sha256"])
        case Note():
            add_event(tx, job, update.type, update.message, update.level, **update.data)
        case TrainingStarted(step=step):
            # The steps after the checkpoint will be trained and reported again.
            for table in (Metric, Sample):
                tx.execute(delete(table).where(table.job_id == job.id, table.step > step))
            set_progress(job, stage="training", step=step)
            if (
                job.progress.get("best_step")
                and job.plan.result
                and step < job.progress["total_steps"]
            ):
                set_progress(
                    job, total_steps=job.plan.result["steps"]
                )  # it may not stop early again
            if step:
                add_event(tx, job, "resumed", f"Resumed from step {step}.", step=step)
        case StepDone():
            _record_step(tx, job, update)
        case RowsAnswered():
            _record_rows(tx, job, update)
        case HeldOutMeasured():
            _record_held_out(tx, job, update)
            sweeps.record_measure(tx, job, update)
        case CheckpointSaved():
            checkpoints.register(tx, storage, job, update, keep_last)


def metrics_of(tx: Transaction, job: Job) -> dict[int, Json]:
    """Returns the metrics of each of the job's steps."""
    rows = tx.execute(select(Metric.step, Metric.values).filter_by(job_id=job.id))
    return dict(rows.tuples().all())


def _has_event(tx: Transaction, job: Job, kind: str) -> bool:
    return tx.scalar(select(Event.number).filter_by(job_id=job.id, type=kind).limit(1)) is not None


def _record_step(tx: Transaction, job: Job, done: StepDone) -> None:
    tx.merge(Metric(job_id=job.id, step=done.step, values=done.metrics, created_at=tx.now))
    for number, rollout in enumerate(done.samples):
        tx.merge(Sample(job_id=job.id, step=done.step, number=number, rollout=rollout.model_dump()))
    loss, reward = done.metrics["loss"], done.metrics.get("reward")
    set_progress(
        job,
        step=done.step,
        loss=loss,
        reward=reward,
        tokens_per_second=done.metrics["tokens_per_second"],
        seconds_left=done.seconds_left,
    )
    _record_pace(tx, job, done)
    total = job.progress["total_steps"]
    if _is_event_due(tx, job):
        rewarded = "" if reward is None else f", reward {reward:.4f}"
        message = f"Step {done.step} of {total}: loss {_shown(loss)}{rewarded}."
        add_event(tx, job, "progress", message, **job.progress)


def _record_rows(tx: Transaction, job: Job, done: RowsAnswered) -> None:
    set_progress(job, stage="predicting", step=done.rows)
    job.stored_bytes = job.plan.prepared_bytes + done.saved_bytes
    if done.seconds_per_row is None:
        return
    total = job.progress["total_steps"]
    seconds_left = (total - done.rows) * done.seconds_per_row
    set_progress(job, tokens_per_second=done.tokens_per_second, seconds_left=seconds_left)
    attempt = tx.get_one(Attempt, (job.id, job.attempt))
    attempt.training_since, attempt.made_progress = attempt.training_since or tx.now, True
    job.pace = job.pace and job.pace | {"step_seconds": done.seconds_per_row}
    if _is_event_due(tx, job):
        add_event(tx, job, "progress", f"Row {done.rows} of {total}.", **job.progress)


def _is_event_due(tx: Transaction, job: Job) -> bool:
    said = select(Event.created_at).where(Event.job_id == job.id, Event.type == "progress")
    last_said = tx.scalar(said.order_by(Event.number.desc()).limit(1)) or 0
    is_last = job.progress["step"] == job.progress["total_steps"]
    return bool(is_last or tx.now - last_said >= PROGRESS_EVENT_SECONDS)


def _record_pace(tx: Transaction, job: Job, done: StepDone) -> None:
    attempt = tx.get_one(Attempt, (job.id, job.attempt))
    attempt.training_since = attempt.training_since or tx.now
    if job.pace and (steps_left := job.progress["total_steps"] - done.step) > 0:
        job.pace = job.pace | {"step_seconds": done.seconds_left / steps_left}


def _record_held_out(tx: Transaction, job: Job, held_out: HeldOutMeasured) -> None:
    step, measures = held_out.step, held_out.metrics
    if held_out.loss is not None or not measures:  # RL has no held-out loss
        measures = {"eval_loss": held_out.loss} | measures
    if metric := tx.get(Metric, (job.id, step)):
        metric.values = metric.values | measures
    set_progress(job, **measures)
    shown = [f"{name.removeprefix('eval_')} {_shown(value)}" for name, value in measures.items()]
    message = f"Held out, at step {step}: {', '.join(shown)}."
    add_event(tx, job, "held_out", message, "info", step=step, **measures)


def _shown(loss: float | None) -> str:
    return "not finite" if loss is None else f"{loss:.4f}"
