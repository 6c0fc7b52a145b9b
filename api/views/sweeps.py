"""Turns stored sweeps into the API's responses."""

from sqlalchemy import select

from api.schemas.sweeps import SweepView
from api.views.jobs import error_view
from core.spec.stored import from_stored
from core.store.database import Transaction
from core.store.halving import ranking
from core.store.tables import Json, PlanRequest, Sweep, Trial


def sweep_view(tx: Transaction, sweep: Sweep) -> SweepView:
    rate = PlanRequest.result["spec"]["training"]["learning_rate"].as_float()
    of_trials = PlanRequest.job_id.in_([trial.job_id for trial in sweep.trials])
    planned = tx.execute(select(PlanRequest.job_id, rate.label("rate")).where(of_trials))
    rates = {row.job_id: row.rate for row in planned}
    trials = [_trial(sweep, trial, rates[trial.job_id]) for trial in ranking(sweep)]
    fields = {
        "id": sweep.id,
        "owner": sweep.owner.name,
        "status": sweep.status,
        "best": sweep.best_id,
        "metric": sweep.metric,
        "grid": sweep.grid,
        "trials": trials,
        "rounds": sweep.rounds,
        "rounds_done": sweep.round,
        "steps_trained": sum(trial["step"] for trial in trials),
        "full_grid_steps": sum(trial["total_steps"] or 0 for trial in trials),
        "findings": sweep.findings,
        "error": sweep.error and error_view(sweep.error),
        "created_at": int(sweep.created_at),
        "finished_at": sweep.finished_at and int(sweep.finished_at),
    }
    return from_stored(SweepView, fields)


def _trial(sweep: Sweep, trial: Trial, learning_rate: float | None) -> Json:
    job = trial.job
    if job.id == sweep.best_id:
        outcome = "won"
    elif job.status == "failed":
        outcome = "failed"
    elif trial.pause_after is None or job.status == "cancelled":
        outcome = "stopped"
    else:
        outcome = "competing"
    return {
        "id": job.id,
        "settings": trial.settings,
        "learning_rate": learning_rate,
        "status": job.status,
        "outcome": outcome,
        "step": job.progress["step"],
        "total_steps": job.progress["total_steps"],
        "value": trial.scores[-1]["value"] if trial.scores else None,
        "scores": trial.scores,
    }
