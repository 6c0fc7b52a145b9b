"""Pages of a job's events and metrics."""

from sqlalchemy import Integer, bindparam, select

from api.schemas.jobs import EventView, MetricView, Page
from core.spec.stored import from_stored
from core.store.database import Transaction
from core.store.tables import Event, Metric

DEFAULT_EVENTS, DEFAULT_METRICS = 100, 1000
_EVENTS = (
    select(Event.number, Event.type, Event.level, Event.message, Event.data, Event.created_at)
    .where(Event.job_id == bindparam("job_id"), Event.number > bindparam("after"))
    .order_by(Event.number)
    .limit(bindparam("most", type_=Integer))
)
_METRICS = (
    select(Metric.step, Metric.values)
    .where(Metric.job_id == bindparam("job_id"), Metric.step > bindparam("after"))
    .order_by(Metric.step)
    .limit(bindparam("most", type_=Integer))
)


def events_page(tx: Transaction, job_id: str, after: str | None, limit: int) -> Page[EventView]:
    last = int(after.removeprefix("evt-")) if after else 0
    rows = tx.connection().execute(_EVENTS, {"job_id": job_id, "after": last, "most": limit + 1})
    views = [
        EventView(
            id=f"evt-{number}",
            type=kind,
            level=level,
            message=message,
            data=data,
            created_at=int(created_at),
        )
        for number, kind, level, message, data, created_at in rows.all()
    ]
    return Page(data=views[:limit], has_more=len(views) > limit)


def metrics_page(tx: Transaction, job_id: str, after: int, limit: int) -> Page[MetricView]:
    rows = tx.connection().execute(_METRICS, {"job_id": job_id, "after": after, "most": limit + 1})
    views = [from_stored(MetricView, values | {"step": step}) for step, values in rows.all()]
    return Page(data=views[:limit], has_more=len(views) > limit)
