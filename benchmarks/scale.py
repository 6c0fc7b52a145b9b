"""What polling, listing and claiming cost with 1,000 and with 100,000 jobs stored.

python -m benchmarks.scale {sqlite,postgresql} [--jobs 100000]

One real job of 50 steps is copied in SQL, with its plan, metrics, events, labels and attempts.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from sqlalchemy import func, select

from core.settings import Settings
from core.store.database import Database
from core.store.tables import Job, Metric
from tests.support import servers
from tests.support.query_work import USERS, fill, operations
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl, make_model

ROUNDS = 40


class Site:
    """A service with `jobs` finished jobs stored, and a short queue."""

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
    """Times each operation on both services in turn, so that both see the same noise."""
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=["sqlite", "postgresql"])
    parser.add_argument("--jobs", type=int, default=100_000)
    given = parser.parse_args()
    with ExitStack() as cleanup:
        small, large = (Site(given.database, jobs, cleanup) for jobs in (1000, given.jobs))
        compare(small, large)


if __name__ == "__main__":
    main()
