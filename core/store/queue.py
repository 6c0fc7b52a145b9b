"""Connects SQL to the scheduler: reads a snapshot, and carries out the decision."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import select

from core.scheduling.schedule import schedule
from core.scheduling.snapshot import ChatReservation, Decision, Demand, Running, Snapshot
from core.spec.hardware import Device, DeviceNeeds
from core.store import job_handlers, states, usage, workers
from core.store.database import Transaction
from core.store.durations import Durations
from core.store.policy import current_policy
from core.store.tables import Attempt, Job, JobStatus, StopReason, StoredChatReservation, User

_COLUMNS = (
    *(Job.id, Job.owner_id, Job.name, Job.shared, Job.status, Job.priority, Job.number, Job.needs),
    *(Job.progress, Job.pace, Job.runs_alone, Job.is_reserving, Job.stop_reason),
    *(Job.time_limit_seconds, Job.seconds_used, Job.created_at, Job.client_handlers, Attempt),
)
_RANK_HOST_BYTES = 2 * 2**30  # host memory for Python, the libraries and CUDA, per GPU


@dataclass(frozen=True)
class Queue:
    snapshot: Snapshot
    rows: dict[str, Any]  # `_COLUMNS`, by job id
    owners: dict[str, User]
    demands: dict[str, Demand]  # for each of those jobs that has a plan
    awaited_handlers: dict[str, list[str]]  # for each job that waits for its owner's process


def read_queue(tx: Transaction, also: tuple[JobStatus, ...] = ()) -> Queue:
    # Use one query: without the write lock, two could show a job as both waiting and running.
    current = (Attempt.job_id == Job.id) & (Attempt.number == Job.attempt)
    query = select(*_COLUMNS).outerjoin(Attempt, current)
    rows = tx.execute(query.where(Job.status.in_(("queued", "running", *also)))).all()
    their_owners = select(User).where(User.id.in_({row.owner_id for row in rows}))
    owners = {user.id: user for user in tx.scalars(their_owners)} if rows else {}
    durations = Durations(tx, rows)
    demands = {row.id: _demand(tx, row, durations) for row in rows if row.needs}
    running = [row for row in rows if row.status == "running"]
    attempts: dict[str, list[Attempt]] = {owner: [] for owner in owners}
    for row in running:
        attempts[row.owner_id].append(row.Attempt)
    limits = {id: usage.limit_of(tx, user, "max_running_devices") for id, user in owners.items()}
    awaited = _awaited_handlers(tx, rows)
    ready = [row for row in rows if row.status == "queued" and row.id not in awaited]
    snapshot = Snapshot(
        now=tx.now,
        offered_devices=workers.offered_devices(tx),
        waiting=[demands[row.id] for row in ready],
        running=[_running(row, demands[row.id]) for row in running],
        usage={id: usage.recent_seconds(tx, user, attempts[id]) for id, user in owners.items()},
        device_limits={id: limit for id, limit in limits.items() if limit is not None},
        policy=current_policy(tx),
        chat_reservations={
            s.worker_id: ChatReservation(s.device, s.memory_bytes)
            for s in tx.scalars(select(StoredChatReservation))
        },
    )
    return Queue(snapshot, {row.id: row for row in rows}, owners, demands, awaited)


def _awaited_handlers(tx: Transaction, rows: Sequence[Any]) -> dict[str, list[str]]:
    """Returns the handlers that keep each job from starting. The scheduler does not see such a
    job, so no device is held or freed for it."""
    served = [row for row in rows if row.client_handlers and row.status in ("queued", "waiting")]
    live = job_handlers.serving(tx) if served else {}
    awaited = {
        row.id: job_handlers.untried(row.client_handlers)
        or job_handlers.missing(row.id, row.client_handlers, live)
        for row in served
    }
    return {job_id: names for job_id, names in awaited.items() if names}


@dataclass(frozen=True)
class Orders:
    decision: Decision
    stops: dict[str, StopReason]

    @property
    def has_stops_or_reservations(self) -> bool:
        """Whether the orders stop a job or reserve devices. Starting jobs is left to workers."""
        return bool(self.stops or self.decision.reserving)


def decide(tx: Transaction, asking: str | None = None) -> Orders:
    """Runs the scheduler, and adds stops for jobs past their time limit. It changes nothing."""
    queue = read_queue(tx)
    decision = schedule(queue.snapshot, asking)
    stops: dict[str, StopReason] = dict(decision.stops)
    for running in queue.snapshot.running:
        job_id = running.job.job_id
        left = _seconds_allowed(tx, queue.rows[job_id])
        if left is not None and left <= 0 and running.can_yield and not running.is_leaving:
            stops[job_id] = "time_limit"
    return Orders(decision, stops)


def give_orders(tx: Transaction, asking: str | None = None) -> Decision:
    """Runs the scheduler and records its stops and reservations. It starts no job."""
    orders = decide(tx, asking)
    for job_id, reason in orders.stops.items():
        states.ask_to_stop(tx, _job(tx, job_id), reason)
    for job_id in orders.decision.reserving:
        _job(tx, job_id).is_reserving = True
    for job_id in orders.decision.after_chat:
        [(worker_id, _), *_] = orders.decision.starts[job_id]
        tx.get_one(StoredChatReservation, worker_id).is_leaving = True
    return orders.decision


def claim(
    tx: Transaction, worker_id: str, lease_seconds: float, unvacated: Collection[str] = ()
) -> list[tuple[Job, list[Device]]]:
    """Starts the jobs that the scheduler gives this worker, and returns each with its devices.

    It skips the `unvacated` devices, where an earlier job's process is still exiting.
    """
    decision, claimed = give_orders(tx, worker_id), []
    devices = {
        offered.device_id: offered.device
        for offered in workers.offered_devices(tx)
        if offered.worker == worker_id
    }
    for job_id, device_ids in decision.starts.items():
        if job_id in decision.after_chat:
            continue
        if all(device_id in devices and device_id[1] not in unvacated for device_id in device_ids):
            job, own = _job(tx, job_id), [devices[device_id] for device_id in device_ids]
            states.start(tx, job, worker_id, own, lease_seconds, job_id in decision.borrowing)
            claimed.append((job, own))
    return claimed


def _job(tx: Transaction, job_id: str) -> Job:
    return tx.scalars(select(Job).where(Job.id == job_id)).one()


def _seconds_allowed(tx: Transaction, row: Any) -> float | None:
    if row.time_limit_seconds is None:
        return None
    in_attempt = tx.now - row.Attempt.started_at if row.status == "running" else 0
    return row.time_limit_seconds - row.seconds_used - in_attempt


def _demand(tx: Transaction, row: Any, durations: Durations) -> Demand:
    seconds, allowed = durations.seconds_left(row), _seconds_allowed(tx, row)
    return Demand(
        job_id=row.id,
        owner=row.owner_id,
        priority=row.priority,
        number=row.number,
        needs=DeviceNeeds(**row.needs),
        seconds=seconds if allowed is None else min(seconds, max(allowed, 0)),
        runs_alone=row.runs_alone,
        is_reserving=row.is_reserving,
        host_bytes=_host_bytes(row),
    )


def _host_bytes(row: Any) -> int:
    """Returns the most host memory that a job may use.

    Even a job on GPUs may merge or check its model in host memory, in float32.
    """
    memory, count = row.needs["memory_bytes"], row.needs.get("count", 1)
    if row.needs["kind"] == "cpu":
        return memory * count
    # If the parameter count is unknown, assume the most that its GPUs could hold in 4 bits.
    parameters = (row.pace or {}).get("parameters", 2 * memory * count)
    return 4 * parameters + _RANK_HOST_BYTES * count


def _running(row: Any, job: Demand) -> Running:
    attempt, progress = row.Attempt, row.progress
    is_trained = progress["step"] >= progress["total_steps"]
    return Running(
        job=job,
        device_ids=tuple((attempt.worker_id, device["id"]) for device in attempt.devices),
        training_since=attempt.training_since,
        can_yield=not is_trained and progress["stage"] in ("loading", "training", "predicting"),
        is_leaving=row.stop_reason is not None,
        is_borrowing=attempt.is_borrowing,
    )
