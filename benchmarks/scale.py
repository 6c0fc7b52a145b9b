"""What polling, listing and claiming cost with 1,000 and with 100,000 jobs stored; then a crowd.

python -m benchmarks.scale {sqlite,postgresql} [--jobs 100000]

One real job of 50 steps is copied in SQL, with its plan, metrics, events, labels and attempts.
"""

import argparse
import asyncio
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import httpx
from sqlalchemy import func, select

from benchmarks.query_work import QUEUED, USERS, fill, operations
from core.settings import Settings
from core.store.database import Database
from core.store.tables import Job, Metric, Worker
from tests import servers
from tests.stack import Stack
from tests.tiny import echo_rows, jsonl, make_model

ROUNDS = 40


class Site:
    """A service with so many finished jobs stored, and the same short queue."""

    def __init__(self, kind: str, jobs: int, cleanup: ExitStack) -> None:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        url = f"sqlite:///{folder}/home/tunery.db"
        if kind == "postgresql":
            url = cleanup.enter_context(servers.postgresql())
        self.stack = cleanup.enter_context(Stack(folder, TUNERY_DATABASE_URL=url)).start("api")
        self.database = Database(Settings(database_url=url).database)
        self.user, *_ = [self.stack.as_new_user(f"u{n}") for n in range(USERS)]
        self.spec = {
            "model": str(make_model(folder / "model")),
            "data": {"train": self.user.upload(jsonl(echo_rows(40)))},
            "training": {"max_steps": 50, "batch_size": 2},
            "metadata": {"project": "first"},
        }
        self.stack.start("worker")
        self.finished = self.user.succeed(self.user.submit(self.spec), 600)["id"]
        self.stack.stop("worker")
        fill(self.database, self.finished, jobs)
        with self.database.write() as tx:
            self.counts = [tx.scalar(select(func.count()).select_from(t)) for t in (Job, Metric)]
            if kind == "postgresql":  # as autovacuum would have by now
                tx.connection().exec_driver_sql("ANALYZE")

    def operations(self) -> dict[str, Callable[[], object]]:
        return operations(self.database, self.user.get, self.stack.get)


def compare(small: Site, large: Site) -> None:
    """In turns, so that both meet the same noise."""
    print("Jobs and metric points:", small.counts, large.counts)
    for name in small.operations():
        times: list[list[float]] = [[], []]
        for _ in range(ROUNDS):
            for site, taken in zip((small, large), times, strict=True):
                operation, began = site.operations()[name], time.perf_counter()
                operation()
                taken.append(1000 * (time.perf_counter() - began))
        few, many = map(statistics.median, times)
        print(f"| {name} | {few:.1f} | {many:.1f} | {many / few:.2f} |")


async def crowd(stack: Stack, job_id: str, pollers: int, streams: int, rounds: int) -> list[str]:
    """Each poller asks at most once a second, and then the job is cancelled. Returns the errors."""
    errors: Counter[str] = Counter()
    times: list[float] = []
    tls = httpx.create_ssl_context()

    def client() -> httpx.AsyncClient:
        known = stack.http
        return httpx.AsyncClient(
            base_url=known.base_url, headers=known.headers, timeout=60, verify=tls
        )

    async def poll(number: int) -> None:
        path = (f"/jobs/{job_id}", f"/jobs/{job_id}/metrics?limit=20", "/queue")[number % 3]
        async with client() as http:
            await asyncio.sleep(number / pollers)
            for _ in range(rounds):
                began = time.monotonic()
                (await http.get(path)).raise_for_status()
                times.append(time.monotonic() - began)
                await asyncio.sleep(max(began + 1 - time.monotonic(), 0))

    async def follow() -> list[str]:
        async with (
            client() as http,
            http.stream("GET", f"/jobs/{job_id}/events?stream=true") as got,
        ):
            return [line[4:] async for line in got.aiter_lines() if line.startswith("id: ")]

    following = asyncio.gather(*(follow() for _ in range(streams)), return_exceptions=True)
    polled = await asyncio.gather(*map(poll, range(pollers)), return_exceptions=True)
    errors.update(repr(error) for error in polled if error)
    assert times, errors
    job = await asyncio.to_thread(stack.post, f"/jobs/{job_id}/cancel")
    events = [event["id"] for event in await asyncio.to_thread(stack.items, job_id, "events")]
    errors.update(f"a stream got {got!r:.200}" for got in await following if got != events)
    errors.update(["the job lost its lease"] * (job["attempts"] - 1))
    print(
        f"{pollers} pollers and {streams} streams of {len(events)} events: {len(times)} answers, "
        f"median {statistics.median(times):.2f} s, most {max(times):.2f} s; "
        f"errors: {dict(errors) or 'none'}"
    )
    return list(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=["sqlite", "postgresql"])
    parser.add_argument("--jobs", type=int, default=100_000)
    given = parser.parse_args()
    with ExitStack() as cleanup:
        small, large = (Site(given.database, jobs, cleanup) for jobs in (1000, given.jobs))
        compare(small, large)
        small.stack.stop("api")
        with large.database.write() as tx:
            tx.delete(tx.get(Worker, "idle"))
        for number in range(1, QUEUED + 1):
            large.stack.post(f"/jobs/job-new-{number}/pause")  # they have no tokens to train on
        job_id = large.user.submit(large.spec | {"training": {"max_steps": 10**6}})
        large.stack.start("worker").wait_for_step(job_id, 1)
        asyncio.run(crowd(large.user, job_id, pollers=200, streams=100, rounds=15))


if __name__ == "__main__":
    main()
