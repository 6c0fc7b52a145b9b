"""A job's events and its steps' metrics as one list, newest first."""

import re

from sqlalchemy import func, literal, select, tuple_

from api.http.paging import by_id, position
from api.openai.answers import FineTuningEvent
from api.openai.metrics import renamed
from api.openai.views import model_of
from api.schemas.jobs import Page
from core.spec.plan import Plan
from core.spec.stored import from_stored
from core.store.database import Transaction
from core.store.tables import Event, Job, Json, Metric

# At equal times, a step sorts before the events that it caused.
_STEP, _EVENT = 0, 1
_SAID = {
    "train_loss": "training loss",
    "valid_loss": "validation loss",
    "train_mean_reward": "train mean reward",
    "full_valid_mean_reward": "full validation mean reward",
}


def page(tx: Transaction, job: Job, after: str | None, limit: int) -> Page[FineTuningEvent]:
    if after and re.fullmatch(_id(job, "(step-)?[0-9]{1,18}"), after):
        found = _history(tx, job, after, limit + 1)
    else:
        found = by_id(_ending(job), after, limit + 1).data + _history(tx, job, None, limit + 1)
    return Page(data=found[:limit], has_more=len(found) > limit)


def _history(tx: Transaction, job: Job, after: str | None, most: int) -> list[FineTuningEvent]:
    # Steps stored by older releases have no time, so they take the job's start.
    step_time = func.coalesce(Metric.created_at, job.started_at or job.created_at)
    steps = select(Metric, step_time).where(Metric.job_id == job.id)
    events = select(Event).where(Event.job_id == job.id, Event.type != "progress")
    if after:
        number = int(after.rpartition("-")[2])
        if "step" in after:
            time, kind = position(tx, step_time, steps.whereclause, Metric.step == number), _STEP
        else:
            is_event = Event.number == number
            time, kind = position(tx, Event.created_at, events.whereclause, is_event), _EVENT
        last = tuple_(literal(time), literal(kind), literal(number))
        steps = steps.where(tuple_(step_time, literal(_STEP), Metric.step) < last)
        events = events.where(tuple_(Event.created_at, literal(_EVENT), Event.number) < last)
    steps = steps.order_by(step_time.desc(), Metric.step.desc()).limit(most + 1)
    events = events.order_by(Event.created_at.desc(), Event.number.desc()).limit(most)
    found = {
        (at, _STEP, row.step): _of_step(job, row, at)
        for row, at in tx.execute(steps)
        if not awaits_validation(job, row)
    }
    for row in tx.scalars(events):
        said = _message(job, str(row.number), row.message, row.created_at, row.level)
        found[row.created_at, _EVENT, row.number] = said
    return [found[key] for key in sorted(found, reverse=True)[:most]]


def awaits_validation(job: Job, metric: Metric) -> bool:
    """Returns whether a step's held-out measures are still to come.

    Scripts read each event only once, so such a step is not shown yet.
    """
    is_latest = (job.progress["stage"], job.progress["step"]) == ("training", metric.step)
    if not is_latest or any(name.startswith("eval_") for name in metric.values):
        return False
    assert job.plan.result
    return from_stored(Plan, job.plan.result).measures_at(metric.step)


def _ending(job: Job) -> list[FineTuningEvent]:
    """Returns the two closing events of a succeeded job. Scripts wait for these exact words."""
    if not (model := model_of(job)):
        return []
    time = job.finished_at or 0
    return [
        _message(job, "end-2", "The job has successfully completed", time),
        _message(job, "end-1", f"New fine-tuned model created: {model}", time),
    ]


def _id(job: Job, within: str) -> str:
    """Returns an event id. It includes the job's, as scripts keep one set of seen ids for all
    jobs."""
    return f"ftevent-{job.id.removeprefix('job-')}-{within}"


def _message(job: Job, within: str, text: str, time: float, level: str = "info") -> FineTuningEvent:
    """Returns a message event. Its `data` is empty, as scripts take any event with data for a
    step."""
    return FineTuningEvent(
        id=_id(job, within),
        type="message",
        level=level,
        message=text,
        data={},
        created_at=int(time),
    )


def _of_step(job: Job, metric: Metric, time: float) -> FineTuningEvent:
    total = job.progress["total_steps"]
    data: Json = {
        name: value for name, value in renamed(metric.values).items() if value is not None
    }
    said = [f"{words}={data[name]:.2f}" for name, words in _SAID.items() if name in data]
    if "reward" in metric.values:
        data["scores"] = _scores(metric.values)
    return FineTuningEvent(
        id=_id(job, f"step-{metric.step}"),
        type="metrics",
        level="info",
        message=f"Step {metric.step}/{total}: {', '.join(said)}",
        data={"step": metric.step, "total_steps": total} | data,
        created_at=int(time),
    )


def _scores(values: Json) -> Json:
    def means(name: str) -> Json:
        return {"train_reward_mean": values[name], "valid_reward_mean": values.get(f"eval_{name}")}

    names = [name for name in values if name.startswith("reward/")]
    graders = [{"name": name.removeprefix("reward/")} | means(name) for name in names]
    return means("reward") | {"graders": graders}
