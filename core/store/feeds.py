"""A feed sends one job's metrics to one tracker. This tracks its position and its failures."""

from sqlalchemy import select

from core.protocol.trackers import Point, Position, TrackerResponse
from core.store import backoff
from core.store.database import Transaction
from core.store.leases import LeaseLost
from core.store.states import ENDED, add_event
from core.store.tables import Event, Feed, Job, Metric

BATCH_STEPS = 500


def of_job(tx: Transaction, job: Job) -> list[Feed]:
    found = (tx.get(Feed, (job.id, tracker["type"])) for tracker in job.spec.get("trackers", []))
    return [feed for feed in found if feed]


def due(tx: Transaction) -> list[tuple[str, str]]:
    rows = select(Feed.job_id, Feed.type).where(Feed.due_at <= tx.now).order_by(Feed.due_at)
    return [(job_id, kind) for job_id, kind in tx.execute(rows)]


def claim(tx: Transaction, job_id: str, kind: str, lease_seconds: float) -> Feed | None:
    feed = tx.get(Feed, (job_id, kind))
    if feed is None or feed.due_at is None or feed.due_at > tx.now:
        return None
    feed.attempt, feed.due_at = feed.attempt + 1, tx.now + lease_seconds
    return feed


def held(tx: Transaction, claimed: Feed) -> Feed:
    """Returns the feed's current row. Raises `LeaseLost` if it was deleted or claimed again."""
    feed = tx.get(Feed, (claimed.job_id, claimed.type))
    if feed is None or feed.attempt != claimed.attempt:
        raise LeaseLost
    return feed


def job_of(tx: Transaction, feed: Feed) -> Job:
    job = tx.scalar(select(Job).where(Job.id == feed.job_id))
    if job is None:
        raise LeaseLost
    return job


def points_after(tx: Transaction, job_id: str, position: Position) -> list[Point]:
    """Returns the next batch of training and held-out points to send, in step order.

    Held-out measures are read from their events, because they reach a step's metrics later than the
    step does, and step 0 has no metrics. If only the final report measures step 0, the later
    held-out points wait for it.
    """
    status = tx.scalar(select(Job.status).where(Job.id == job_id))
    steps = select(Metric).where(Metric.job_id == job_id, Metric.step > position.training)
    points = [
        Point(
            series="training",
            step=metric.step,
            values={k: v for k, v in metric.values.items() if not k.startswith("eval_")},
        )
        for metric in tx.scalars(steps.order_by(Metric.step).limit(BATCH_STEPS))
    ]
    step = Event.data["step"].as_integer()
    is_new = (Event.job_id == job_id) & (Event.type == "held_out") & (step > position.held_out)
    latest_first = select(Event.data).where(is_new).order_by(step, Event.number.desc())
    held_out: dict[int, Point] = {}
    for data in tx.scalars(latest_first.limit(BATCH_STEPS)):
        values = {name: value for name, value in data.items() if name != "step"}
        held_out.setdefault(
            data["step"], Point(series="held_out", step=data["step"], values=values)
        )
    if position.held_out < 0 and 0 not in held_out and status not in ENDED:
        held_out.clear()
    return sorted([*points, *held_out.values()], key=lambda point: point.step)


def opened(tx: Transaction, feed: Feed, answer: TrackerResponse) -> None:
    """Records where the tracker keeps the job's run, and tells the user if that is new."""
    if (answer.url, answer.path) != (feed.url, feed.path):
        feed.url, feed.path = answer.url, answer.path
        message = f"The {feed.type} run is at {answer.url or answer.path}"
        where = {"tracker": feed.type, "url": answer.url, "path": answer.path}
        add_event(tx, job_of(tx, feed), "tracker", message, "info", **where)


def advance(tx: Transaction, claimed: Feed, position: Position) -> None:
    """Records how far the feed has been sent.

    Only new steps clear its failures: resending old ones does not show that the tracker works.
    """
    feed = held(tx, claimed)
    if position.training > Position.model_validate(claimed.position).training:
        _note_recovery(tx, feed)
    feed.position = position.model_dump()


def closed(tx: Transaction, feed: Feed, as_of: Job) -> None:
    """Records that the tracker's run was closed, with the job in the state `as_of`.

    The feed is idle until the job next starts or ends. If that has happened since, it is due now.
    """
    _note_recovery(tx, feed)
    job = job_of(tx, feed)
    is_current = (job.attempt, job.finished_at) == (as_of.attempt, as_of.finished_at)
    feed.due_at = None if is_current and as_of.status != "running" else tx.now


def failed(tx: Transaction, feed: Feed, error: str) -> None:
    """Records a failure and schedules a retry. The user is told of the first and the last."""
    feed.failures, feed.error = feed.failures + 1, error
    feed.due_at = backoff.next_try(tx.now, feed.failures)
    if feed.failures == 1 or feed.due_at is None:
        then = "It is tried again for a day" if feed.due_at else "It is given up"
        message = f"The {feed.type} tracker failed: {error} The job is unharmed. {then}."
        add_event(tx, job_of(tx, feed), "tracker_failed", message, "warn", tracker=feed.type)


def _note_recovery(tx: Transaction, feed: Feed) -> None:
    if feed.error:
        message = f"The {feed.type} tracker works again."
        add_event(tx, job_of(tx, feed), "tracker_recovered", message, tracker=feed.type)
    feed.failures, feed.error = 0, None
