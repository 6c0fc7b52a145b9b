"""The processor time of a scheduler's tick and of the queue's view, as the queue grows.

    python -m benchmarks.long_queue [--jobs 100 1000]

Twenty users' jobs of mixed sizes wait for one busy box of eight GPUs. Both are read from SQLite.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from api.views.queue import QueueView
from core.service import Service
from core.settings import Settings
from core.spec.hardware import Device
from core.store import accounts, people, plans, queue
from tests.support import store_steps as steps

USERS, GPUS, ROUNDS = 20, 8, 7


def busy_service(folder: Path, waiting: int) -> Service:
    service = Service.open(Settings(home=folder, database_url=None, broker_url=None))
    draw = random.Random(0)
    with service.database.write() as tx:
        accounts.set_admin_key(tx, "admin")
        users = [people.add_user(tx, f"u{number}").name for number in range(USERS)]
        gpu = {"kind": "cuda", "name": "GPU", "memory_bytes": 80, "capability": 9.0}
        steps.add_worker(tx, "box", [Device(id=str(number), **gpu) for number in range(GPUS)])

        def add_job(devices: int) -> None:
            job = steps.submit(tx, draw.choice(users))
            needs = {"kind": "cuda", "memory_bytes": draw.randint(40, 80), "count": devices}
            result = steps.plan_result(job.spec) | {
                "device": needs,
                "steps": draw.randint(10, 10**6),
            }
            plans.record(tx, job.plan, result, 0, is_provisional=False)
            plans.succeed(tx, job.plan)

        for _ in range(GPUS):
            add_job(1)
        queue.claim(tx, "box", 10**6)
        for _ in range(waiting):
            add_job(draw.choice([1] * 12 + [2, 4, 8]))
    return service


def operations(service: Service) -> dict[str, Callable[[], object]]:
    with service.database.read() as tx:
        user = steps.user(tx, "u0")

    def tick() -> None:
        with service.database.read() as tx:
            queue.decide(tx)

    def view() -> None:
        QueueView(service).page(user, None, 10_000).model_dump_json()  # a new view has no cache

    return {"A scheduler's tick": tick, "The queue's view": view}


def milliseconds(operation: Callable[[], object]) -> float:
    began = time.process_time()
    operation()
    return 1000 * (time.process_time() - began)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs=2, default=[100, 1000])
    with tempfile.TemporaryDirectory() as folder:
        sizes = parser.parse_args().jobs
        short, long = (operations(busy_service(Path(folder) / str(n), n)) for n in sizes)
        for name in short:
            rounds = [(milliseconds(short[name]), milliseconds(long[name])) for _ in range(ROUNDS)]
            few, many = map(statistics.median, zip(*rounds, strict=True))
            print(f"| {name} | {few:.1f} | {many:.1f} | {many / few:.1f} |")


if __name__ == "__main__":
    main()
