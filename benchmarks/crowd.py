"""How long 200 pollers wait for their answers, while 100 streams follow a job that trains.

python -m benchmarks.crowd {sqlite,postgresql} [--processes 1] [--seconds 15]
"""

import argparse
import asyncio
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support import servers
from tests.support.crowd import crowd
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl, make_model


def processor_seconds(api: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in (api, *api.children()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", choices=["sqlite", "postgresql"])
    parser.add_argument("--processes", default="1", help="of the API")
    parser.add_argument("--seconds", type=int, default=15)
    given = parser.parse_args()
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        settings = {"TUNERY_API_PROCESSES": given.processes}
        if given.database == "postgresql":
            settings["TUNERY_DATABASE_URL"] = cleanup.enter_context(servers.postgresql())
        stack = cleanup.enter_context(Stack(folder, **settings)).start("api").start("worker")
        user = stack.as_new_user("ada")
        spec = {
            "model": str(make_model(folder / "model")),
            "data": {"train": user.upload(jsonl(echo_rows(40)))},
            "training": {"max_steps": 10**6, "batch_size": 2},
        }
        job_id = user.wait_for_step(user.submit(spec), 20)["id"]
        print(f"Load average before the crowd: {os.getloadavg()[0]:.1f}")
        api = psutil.Process(stack.processes["api"].pid)
        before = processor_seconds(api)
        errors = asyncio.run(crowd(user, job_id, pollers=200, streams=100, rounds=given.seconds))
        print(f"The API took {processor_seconds(api) - before:.1f} s of processor time.")
    sys.exit(bool(errors))


if __name__ == "__main__":
    main()
