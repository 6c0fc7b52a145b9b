"""Successive halving: after each round of a sweep, the better trials resume and the rest stop.

All of a sweep's state is in SQL, and each decision is one transaction, so it survives restarts.
"""

from collections.abc import Callable
from functools import partial

from sqlalchemy import select

from core.protocol.tasks import TrialMeasure
from core.store import states, sweeps
from core.store.database import Transaction
from core.store.sweep_findings import findings_of
from core.store.tables import Json, Sweep, Trial

_NO_HELD_OUT_ROWS = {
    "message": "A sweep ranks its trials on held-out rows, and this data has none. Give "
    "data.eval, or more rows and a data.eval_fraction above 0.",
    "code": "invalid_value",
    "param": "spec.data.eval",
}
_OTHER_ROWS = {
    "message": "The trials were measured on different held-out rows, so they cannot be ranked. The "
    "data, or a date in the chat template, changed while they were planned. Submit it again.",
    "code": "conflict",
    "param": "spec.data",
}
_NOT_FINITE = {
    "message": "No trial has a finite held-out measure. Try lower learning rates.",
    "code": "loss_not_finite",
    "param": "grid",
}


def due_decisions(tx: Transaction) -> list[Callable[[], None]]:
    """Returns the decisions that running sweeps wait for. Calling one needs a write transaction."""
    running = tx.scalars(select(Sweep).filter_by(status="running").order_by(Sweep.number))
    return [decision for sweep in running.all() if (decision := _due_decision(tx, sweep))]


def _due_decision(tx: Transaction, sweep: Sweep) -> Callable[[], None] | None:
    if sweep.best_id:
        winner = [trial for trial in sweep.trials if trial.job_id == sweep.best_id]
        has_ended = all(trial.job.status in states.ENDED for trial in winner)
        return partial(_end_as, tx, sweep, winner) if has_ended else None
    entered = [trial for trial in sweep.trials if trial.pause_after is not None]
    alive = [trial for trial in entered if trial.job.status not in states.ENDED]
    if not alive:
        return partial(_end_as, tx, sweep, entered)
    if any(_has_no_held_out_rows(trial) for trial in alive):
        return partial(sweeps.end, tx, sweep, "failed", _NO_HELD_OUT_ROWS)
    if all(each.job.status == "paused" and sweeps.has_finished_round(tx, each) for each in alive):
        return partial(_decide_round, tx, sweep, alive)
    return None


def _has_no_held_out_rows(trial: Trial) -> bool:
    if trial.scores or trial.job.status not in ("queued", "running", "paused"):
        return False
    plan = trial.job.plan.result
    return plan is not None and plan["rows"]["eval"] == 0


def _end_as(tx: Transaction, sweep: Sweep, last: list[Trial]) -> None:
    """Ends a sweep with the outcome of its last trials."""
    failed = [trial.job for trial in last if trial.job.error]
    if any(trial.job.status == "succeeded" for trial in last):
        sweeps.end(tx, sweep, "succeeded")
    elif failed and (error := failed[0].error):
        which = "The winning trial" if sweep.best_id else "No trial is left. The first to fail"
        message = f"{which}, {failed[0].id}, failed with: {error['message']}"
        sweeps.end(tx, sweep, "failed", error | {"message": message})
    else:
        sweeps.end(tx, sweep, "cancelled")


def _decide_round(tx: Transaction, sweep: Sweep, trials: list[Trial]) -> None:
    later_rounds = sweep.rounds[sweep.round + 1 :]
    measures = {trial: _measure_of(trial, is_last=not later_rounds) for trial in trials}
    for trial, measure in measures.items():
        score = {"step": sweeps.pause_step(trial), "value": measure.value}
        trial.scores = [*trial.scores, score]
    sweep.round += 1
    if len({measure.rows_sha256 for measure in measures.values()}) > 1:
        return sweeps.end(tx, sweep, "failed", _OTHER_ROWS)
    ranked = [trial for trial in ranking(sweep) if trial in measures]
    ranked = [trial for trial in ranked if measures[trial].value is not None]
    if not ranked:
        return sweeps.end(tx, sweep, "failed", _NOT_FINITE)
    going_on = ranked[: later_rounds[0]["trials"] if later_rounds else 1]
    for trial in sweep.trials:
        if trial.pause_after is not None and trial not in going_on:
            sweeps.stop_trial(tx, trial, _why_stopped(sweep, trial, going_on[0]))
    if not later_rounds:
        sweep.best_id = going_on[0].job_id
        sweep.findings = findings_of(sweep, [(trial, measures[trial]) for trial in ranked[:2]])
        going_on[0].measures = {}
    for trial in going_on:
        trial.pause_after = later_rounds[0]["share"] if later_rounds else None
        news = f"It goes on to round {sweep.round + 1} of" if later_rounds else "It has won"
        states.add_event(tx, trial.job, "sweep", f"{news} its sweep.", sweep=sweep.id)
        # in a short job, two rounds can end at one step
        if not sweeps.has_finished_round(tx, trial):
            states.resume(tx, trial.job)


def _measure_of(trial: Trial, *, is_last: bool) -> TrialMeasure:
    """Returns the measure to rank by. With `keep_best`, the best checkpoint is what is exported."""
    latest = trial.measures[str(sweeps.pause_step(trial))]
    best = trial.measures.get(str(trial.job.progress.get("best_step")), latest)
    candidates = [best] if is_last else [best, latest]
    return TrialMeasure.model_validate(min(candidates, key=partial(_badness, trial.sweep)))


def ranking(sweep: Sweep) -> list[Trial]:
    """Returns the trials, best first: by how many rounds they lasted, and then by their value."""

    def key(trial: Trial) -> tuple[int, float]:
        return -len(trial.scores), _badness(sweep, trial.scores[-1]) if trial.scores else 0

    return sorted(sweep.trials, key=key)


def _badness(sweep: Sweep, score: Json) -> float:
    if score["value"] is None:
        return float("inf")
    return float(score["value"] if sweep.lower_is_better else -score["value"])


def _why_stopped(sweep: Sweep, trial: Trial, leader: Trial) -> str:
    own = trial.scores[-1]["value"] if trial.scores else None
    shown = "not finite" if own is None else f"{own:.4f}"
    return (
        f"Its sweep has stopped it after round {sweep.round}: its held-out {sweep.metric} is "
        f"{shown}, and the leader's is {leader.scores[-1]['value']:.4f}. To finish and export it "
        "anyway, retry it."
    )
