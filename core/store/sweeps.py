"""Submitting and cancelling sweeps, and what a worker records of their trials.

A trial is an ordinary job that pauses at set steps. `halving.py` decides which trials go on.
"""

import math

from sqlalchemy import delete, exists, select

from core.errors import TuneryError
from core.protocol.grading import UNMEASURED
from core.protocol.tasks import HeldOutMeasured, TrialOrders
from core.spec.sweep import SweepSpec
from core.store import jobs, states
from core.store.database import Transaction
from core.store.tables import Checkpoint, Job, Json, Sweep, SweepStatus, Trial, User, new_id

# After fewer steps, trials differ by little more than their first batches.
FEWEST_STEPS = 4


def submit(
    tx: Transaction, user: User, request: SweepSpec, idempotency_key: str | None = None
) -> Sweep:
    """Stores a sweep and all of its trials. If one trial is refused, nothing is stored."""
    submitted = request.model_dump(mode="json", exclude_unset=True)
    same_key = select(Sweep).filter_by(owner_id=user.id, idempotency_key=idempotency_key)
    if idempotency_key and (earlier := tx.scalar(same_key)):
        if earlier.request != submitted:
            message = (
                f"This Idempotency-Key was used for {earlier.id}, which differs. Use a new key."
            )
            raise TuneryError(message, code="conflict", param="Idempotency-Key")
        return earlier
    rounds = request.rounds()
    sweep = Sweep(
        id=new_id("sweep"),
        owner_id=user.id,
        idempotency_key=idempotency_key,
        status="running",
        request=submitted,
        grid=request.resolved_grid,
        metric=request.resolved_metric,
        lower_is_better=request.lower_is_better,
        rounds=[each.model_dump() for each in rounds],
        findings=[],
        created_at=tx.now,
    )
    tx.add(sweep)
    for position, settings in enumerate(request.combinations()):
        job = jobs.submit(tx, user, request.trial_spec(settings, sweep.id))
        trial = Trial(job=job, sweep_id=sweep.id, position=position, settings=settings)
        trial.pause_after, trial.scores, trial.measures = rounds[0].share, [], {}
        tx.add(trial)
    tx.flush()
    return sweep


def cancel(tx: Transaction, sweep: Sweep) -> None:
    if sweep.status in ("succeeded", "failed"):
        raise TuneryError(f"The sweep has already {sweep.status}.", code="conflict")
    if sweep.status == "running":
        end(tx, sweep, "cancelled")


def end(tx: Transaction, sweep: Sweep, status: SweepStatus, error: Json | None = None) -> None:
    """Ends a sweep, and cancels the trials that still take part in it."""
    sweep.status, sweep.error, sweep.finished_at = status, error, tx.now
    for trial in sweep.trials:
        if trial.pause_after is not None or trial.job_id == sweep.best_id:
            stop_trial(tx, trial, "Its sweep has ended.")


def stop_trial(tx: Transaction, trial: Trial, reason: str) -> None:
    """Removes a trial from its sweep and cancels its job. If retried, the job runs to its end."""
    trial.pause_after, trial.measures = None, {}
    if trial.job.status not in states.ENDED:
        states.add_event(tx, trial.job, "sweep", reason, sweep=trial.sweep_id)
        states.cancel(tx, trial.job)


def pause_step(trial: Trial) -> int | None:
    """Returns the step at which a trial pauses next. None if it has no plan, or pauses no more."""
    plan = trial.job.plan.result
    if trial.pause_after is None or not plan:
        return None
    step = max(math.ceil(trial.pause_after * plan["steps"]), FEWEST_STEPS)
    return int(min(step, trial.job.progress["total_steps"]))  # `keep_best` may have lowered that


def has_finished_round(tx: Transaction, trial: Trial) -> bool:
    step = pause_step(trial)
    saved = tx.scalar(select(Checkpoint.manifest).filter_by(job_id=trial.job_id, step=step))
    return saved is not None and UNMEASURED not in saved["files"]


def orders_for(tx: Transaction, job: Job) -> TrialOrders | None:
    """Returns what a job's training must do for its sweep, if it takes part in one."""
    trial = tx.get(Trial, job.id)
    if trial is None or (step := pause_step(trial)) is None:
        return None
    return TrialOrders(pause_at=step, metric=trial.sweep.metric)


def pause_if_round_is_over(tx: Transaction, job: Job) -> bool:
    """Pauses a running trial that has saved its round's last step. Returns whether it did."""
    trial = tx.get(Trial, job.id)
    if trial is None or not has_finished_round(tx, trial):
        return False
    job.stop_reason = "pause"
    states.requeue(tx, job, "pause", "It waits to be compared with the other trials of its sweep.")
    return True


def record_measure(tx: Transaction, job: Job, measured: HeldOutMeasured) -> None:
    """Keeps a trial's latest held-out measure, and that of its best checkpoint."""
    trial = tx.get(Trial, job.id)
    if trial is None or trial.pause_after is None or measured.for_sweep is None:
        return
    best = str(job.progress.get("best_step"))
    kept = {step: measure for step, measure in trial.measures.items() if step == best}
    trial.measures = kept | {str(measured.step): measured.for_sweep.model_dump()}


def forget_empty(tx: Transaction) -> None:
    """Deletes the ended sweeps whose jobs have all been deleted."""
    has_trials = exists().where(Trial.sweep_id == Sweep.id)
    tx.execute(delete(Sweep).where(Sweep.status != "running", ~has_trials))
