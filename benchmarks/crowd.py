"""How long 200 pollers wait for their answers, while 100 streams follow a job that trains.

python -m benchmarks.crowd {sqlite,postgresql} [--processes 1] [--seconds 15]
"""

import argparse
import asyncio
import os
import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

import httpx
import psutil

from tests.support import servers
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl, make_model


async def _read_answer(reader: asyncio.StreamReader) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200"), head.partition(b"\r")[0]
    await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))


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
        url, key = stack.http.base_url, stack.http.headers["authorization"]
        request = f"GET /v1{path} HTTP/1.1\r\nHost: {url.host}\r\nAuthorization: {key}\r\n\r\n"
        await asyncio.sleep(number / pollers)
        # A bare socket, because httpx would take more of the shared cores than the API does.
        reader, writer = await asyncio.open_connection(url.host, url.port)
        with closing(writer):
            for _ in range(rounds):
                began = time.monotonic()
                writer.write(request.encode())
                await asyncio.wait_for(_read_answer(reader), 60)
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
        f"median {1000 * statistics.median(times):.0f} ms, most {1000 * max(times):.0f} ms; "
        f"errors: {dict(errors) or 'none'}"
    )
    return list(errors)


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
