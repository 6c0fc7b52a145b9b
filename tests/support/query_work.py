"""A long history of jobs, and a count of the SQLite instructions that each query on it takes."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from fastapi.testclient import TestClient
from sqlalchemy import Text, case, cast, event, literal, select, true

from api.app import create_app
from api.views.queue import QueueView
from core.service import Service
from core.settings import Settings
from core.store import accounts, people, queue
from core.store.database import Database
from core.store.tables import Base, Metric, User, Worker
from tests.support import store_steps as steps

USERS, QUEUED = 5, 20
_COPIED = [
    "jobs",
    "plans",
    "job_labels",
    "attempts",
    "events",
    "metrics",
    "checkpoints",
    "artifacts",
]


def fill(database: Database, job_id: str, jobs: int) -> None:
    """Copies a finished job into a history of `jobs` jobs. Adds a short queue and a worker."""
    _copy(database, job_id, jobs - 1, "old", _COPIED)
    _copy(
        database, job_id, QUEUED, "new", _COPIED[:2], status="queued", attempt=0, finished_at=None
    )
    with database.write() as tx:
        steps.add_worker(tx, "idle", [steps.CPU.model_copy(update={"memory_bytes": 2**40})])


def _copy(
    database: Database, job_id: str, count: int, prefix: str, tables: list[str], **changes: object
) -> None:
    numbers = select(literal(1).label("n")).cte(recursive=True, nesting=True)
    numbers = numbers.union_all(select(numbers.c.n + 1).where(numbers.c.n < count))
    name = f"-{prefix}-" + cast(numbers.c.n, Text)
    with database.write() as tx:
        users = list(tx.scalars(select(User.id).where(User.name != "admin").order_by(User.name)))
        owner = case(dict(enumerate(users)), value=numbers.c.n % USERS)
        for table in map(Base.metadata.tables.get, tables):
            values = {c.name: c for c in table.c if c is not table.autoincrement_column}
            new = {"job_id": "job" + name, "owner_id": owner, "id": table.name[:-1] + name}
            if table.name == "checkpoints":
                new["id"] = table.c.id + name
            if table.name == "job_labels":  # a project has 50 jobs
                new["value"] = cast(numbers.c.n // 50, Text)
            if table.name == "jobs":
                new |= {k: literal(v, table.c[k].type) for k, v in changes.items()}
            values |= {column: value for column, value in new.items() if column in values}
            of_job = table.c["id" if table.name == "jobs" else "job_id"] == job_id
            rows = select(*values.values()).select_from(numbers).join(table, true())
            tx.execute(table.insert().from_select(list(values), rows.where(of_job)))


def operations(
    database: Database, as_user: Callable[..., object], as_admin: Callable[..., object]
) -> dict[str, Callable[[], object]]:
    """Returns the operations to measure, by name.

    `as_user` and `as_admin` GET a path under /v1, with parameters.
    """

    def claim() -> None:
        with database.write() as tx:
            assert queue.claim(tx, "idle", 30)
            tx.flush()
            tx.rollback()

    old = "job-old-500"
    return {
        "Poll a finished job": partial(as_user, f"/jobs/{old}"),
        "Poll a queued job": partial(as_user, "/jobs/job-new-5"),
        "A job's metrics": partial(as_user, f"/jobs/{old}/metrics"),
        "A job's events": partial(as_user, f"/jobs/{old}/events"),
        "List jobs": partial(as_user, "/jobs"),
        "List from the middle": partial(as_user, "/jobs", after=old),
        "List by status": partial(as_user, "/jobs", status=["queued", "running"]),
        "List by label": partial(as_user, "/jobs", **{"metadata[project]": "7"}),
        "List by name": partial(as_user, "/jobs", name="rare"),
        "List by a common name": partial(as_user, "/jobs", name="common"),
        "List everyone's": partial(as_admin, "/jobs"),
        "The queue": partial(as_user, "/queue"),
        "Claim": claim,
    }


def count_instructions(folder: Path, jobs: int, metrics: int) -> dict[str, int]:
    service = Service.open(Settings(home=folder, database_url=None, broker_url=None))
    key = _first_job(service.database, jobs, metrics)
    client, counts = TestClient(create_app(service)), [0]

    def tick() -> None:
        counts[0] += 1

    @event.listens_for(service.database.engine, "checkout")
    def watch(connection, *_) -> None:
        connection.set_progress_handler(tick, 1)

    def get(key: str, path: str, **parameters: object) -> None:
        client.app.state.queue_view = QueueView(
            service
        )  # a new view, so that no cached queue is served
        headers = {"Authorization": f"Bearer {key}"}
        client.get(f"/v1{path}", params=parameters, headers=headers).raise_for_status()

    def cost(operation: Callable[[], object]) -> int:
        operation()  # a new connection reads the schema
        before = counts[0]
        operation()
        return counts[0] - before

    named = operations(service.database, partial(get, key), partial(get, "admin"))
    return {name: cost(operation) for name, operation in named.items()}


def _first_job(database: Database, jobs: int, metrics: int) -> str:
    """Makes the users and one job, and copies it. Returns the first user's key."""
    values = ["loss", "learning_rate", "grad_norm", "epoch", "tokens", "tokens_per_second"]
    point = dict.fromkeys([*values, "device_memory_bytes"], 1)
    with database.write() as tx:
        accounts.set_admin_key(tx, "admin")
        first, *_ = [people.add_user(tx, f"u{n}") for n in range(USERS)]
        job = steps.submit(tx, first.name, metadata={"project": "first"}, name="common")
        steps.plan_all(tx)
        steps.finish(tx, job)
        job.plan.result = None  # the test's plan is not a complete one
        tx.delete(tx.get(Worker, "worker"))
        tx.add_all(Metric(job_id=job.id, step=n + 1, values=point) for n in range(metrics))
        key = people.add_key(tx, first, "benchmark")[1]
    fill(database, job.id, jobs)
    return key
