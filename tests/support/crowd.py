"""Many pollers and event streams at once, against a job that is training."""

import asyncio
import re
import statistics
import time
from collections import Counter
from contextlib import closing

import httpx

from tests.support.stack import Stack


async def _read_answer(reader: asyncio.StreamReader) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 200"), head.partition(b"\r")[0]
    await reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))


async def crowd(stack: Stack, job_id: str, pollers: int, streams: int, rounds: int) -> list[str]:
    """Polls and streams a running job, then cancels it.

    Returns the errors. Each poller makes at most one request a second.
    """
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
