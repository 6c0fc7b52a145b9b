"""Tries a job's handlers on a few rows before the job queues.

The plan writes the calls. The owner's process gets them straight from the API, so no worker waits
for a process that may not have been started yet.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from sqlalchemy import select

from core.protocol.calls import TrialCall, read_trial_calls
from core.protocol.tasks import Failed
from core.spec.client_handlers import client_handlers, described
from core.store import job_handlers, states
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import ClientConnection, Job, PlanRequest

_FAILURE_CODES = {"grader": "grader_failed", "environment": "environment_failed"}


@dataclass(frozen=True)
class Outcome:
    result: Any
    error: str | None


def unfinished_jobs(tx: Transaction, connection: ClientConnection) -> list[Any]:
    """Returns what `due` needs to know of each of the connection's jobs that has not ended."""
    query = select(Job.id, Job.client_handlers, PlanRequest.prepared_attempt)
    query = query.join(PlanRequest, PlanRequest.job_id == Job.id).order_by(Job.number)
    unfinished = Job.id.in_(connection.job_ids) & Job.status.not_in(states.ENDED)
    return list(tx.execute(query.where(unfinished)))


def due(storage: Storage, connection: ClientConnection, job: Any) -> dict[str, list[TrialCall]]:
    """Returns the calls of each trial that this connection can run for a job, by handler."""
    names = [n for n in job_handlers.untried(job.client_handlers) if n in connection.handlers]
    if not (names and job.prepared_attempt):
        return {}
    calls = read_trial_calls(storage.prepared(job.id, job.prepared_attempt))
    return {name: [call for call in calls if call.handler == name] for name in names}


def judge(
    tx: Transaction, job: Job, name: str, calls: list[TrialCall], outcomes: Mapping[str, Outcome]
) -> None:
    """Fails the job if the handler failed on a row of the data, and otherwise lets it queue."""
    errors = [(call, _error_of(call, outcomes[call.id])) for call in calls]
    failures = [(call, error) for call, error in errors if error]
    for call, error in failures:
        if call.made_up is None:
            return _fail(tx, job, name, call, error)
    scores = [outcomes[call.id].result for call, error in errors if _is_scored(call, error)]
    own = [outcomes[c.id].result for c, e in errors if _is_scored(c, e) and c.made_up is None]
    shown = f" The first rows scored {', '.join(f'{score:g}' for score in own)}." if own else ""
    message = f"The {described(name)} passed its trial.{shown}"
    states.add_event(tx, job, "client_trial", message, name=name, scores=own)
    if warning := _warning(name, failures, scores):
        states.add_event(tx, job, "plan_warning", warning, "warn")
    job_handlers.set_entries(job, [name], is_tried=True)
    is_planned = job.plan.status == "succeeded" and not job.plan.is_provisional
    if job.status == "waiting" and is_planned and not job_handlers.untried(job.client_handlers):
        states.follow_plan(tx, job)


def _is_scored(call: TrialCall, error: str | None) -> bool:
    return call.method == "grade" and error is None


def _error_of(call: TrialCall, outcome: Outcome) -> str | None:
    if outcome.error is not None or call.method != "grade":
        return outcome.error
    is_number = isinstance(outcome.result, int | float) and abs(outcome.result) <= 1e308
    return None if is_number else "It returned no finite number."


def _fail(tx: Transaction, job: Job, name: str, call: TrialCall, error: str) -> None:
    where = f" on line {call.line}" if call.line else ""
    failure = Failed(
        message=f"The {described(name)} failed{where}, in its trial before the job. {error}",
        code=_FAILURE_CODES[name.partition("/")[0]],
        param=client_handlers(job.spec)[name],
    )
    states.fail(tx, job, failure.model_dump(exclude={"kind"}))


def _warning(name: str, failures: list[tuple[TrialCall, str]], scores: list[float]) -> str | None:
    if failures:
        call, error = failures[0]
        return (
            f"The {described(name)} fails on the answer {(call.made_up or '')[-80:]!r}, and would "
            f"fail the job if the model wrote one like it. {error}"
        )
    if len(set(scores)) == 1:
        return (
            f"The {described(name)} gave {scores[0]:g} to all of {len(scores)} trial answers: the "
            "rows' own, wrong ones and an empty one. A score that never varies teaches nothing."
        )
    return None
