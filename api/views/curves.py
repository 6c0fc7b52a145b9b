"""A job's metrics as columns, downsampled so that a long run draws fast and keeps its spikes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby
from typing import Literal

from pydantic_core import from_json
from sqlalchemy import Text, cast, func, select

from core.spec.base import Record
from core.store.database import Transaction
from core.store.tables import Event, Job, Json, Metric

_ROWS_AT_ONCE = 4096


class Curve(Record):
    """One measure. The lists have the same length, with an item for each bucket of `width`
    steps."""

    step: list[int]
    """The last step in the bucket at which it was measured."""
    mean: list[float | None]
    """The mean of the bucket's finite values. Null if it has none."""
    min: list[float | None]
    """The lowest of them."""
    max: list[float | None]
    """The highest of them."""


class Curves(Record):
    """All of a job's measures over a range of steps."""

    object: Literal["curves"] = "curves"
    """The kind of object."""
    width: int
    """The steps in each bucket. Buckets end at multiples of it."""
    last_step: int
    """The last step in the range that has been trained; `after` if there is none."""
    revision: str
    """While this stays the same, no step before `last_step` changes. A resumed job trains some
    steps again."""
    curves: dict[str, Curve]
    """By the measure's name. Held-out measures begin with `eval_`, and may have a step 0."""


def read_curves(
    tx: Transaction, job: Job, *, after: int, until: int, points: int, width: int
) -> Curves:
    in_range = (Metric.job_id == job.id, Metric.step > after, Metric.step <= until)
    last_step = tx.scalar(select(func.max(Metric.step)).where(*in_range)) or after
    while -(-last_step // width) - after // width > points:
        width *= 2
    curves: dict[str, Curve] = defaultdict(lambda: Curve(step=[], mean=[], min=[], max=[]))
    if after == 0:
        _add_point(curves, [(0, _before_training(tx, job))])
    steps = _steps(tx, job, after, last_step)
    for _, run in groupby(steps, lambda row: (row[0] - 1) // width):
        _add_point(curves, list(run))
    revision = f"{job.attempt}-{job.status}-{job.progress.get('stage')}"
    return Curves(width=width, last_step=last_step, revision=revision, curves=curves)


def _before_training(tx: Transaction, job: Job) -> Json:
    held_out = select(Event.data).where(Event.job_id == job.id, Event.type == "held_out")
    at_start = held_out.where(Event.data["step"].as_integer() == 0)
    measures = tx.scalar(at_start.order_by(Event.number.desc()).limit(1)) or {}
    return {name: value for name, value in measures.items() if name != "step"}


def _steps(tx: Transaction, job: Job, after: int, until: int) -> Iterator[tuple[int, Json]]:
    """Yields each step with its metrics, in short queries that hold up no writer.

    Each query returns one JSON string. Fetched row by row, concurrent requests for several jobs
    would spend their time handing the GIL to each other.
    """
    member = '"' + cast(Metric.step, Text) + '":' + cast(Metric.values, Text)
    of_job = select(func.aggregate_strings(member, ",")).where(Metric.job_id == job.id)
    for start in range(after, until, _ROWS_AT_ONCE):
        batch = of_job.where(Metric.step.between(start + 1, min(start + _ROWS_AT_ONCE, until)))
        by_step = from_json(f"{{{tx.scalar(batch) or ''}}}")
        for step in sorted(by_step, key=int):
            yield int(step), by_step[step]


def _add_point(curves: dict[str, Curve], run: list[tuple[int, Json]]) -> None:
    rows = [values for _, values in run]
    for name in sorted(set().union(*rows)):
        finite = [value for row in rows if (value := row.get(name)) is not None]
        curve = curves[name]
        curve.step.append(next(step for step, values in reversed(run) if name in values))
        curve.mean.append(sum(finite) / len(finite) if finite else None)
        curve.min.append(min(finite, default=None))
        curve.max.append(max(finite, default=None))
