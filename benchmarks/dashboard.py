"""How long the dashboard takes to draw long curves, against paging through the same metrics.

    python -m benchmarks.dashboard [--steps 100000]

The metrics are made up, nine a step as in SFT. It needs `chromium` on the PATH.
"""

import argparse
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Page

from tests.support.browser import chromium, sign_in
from tests.support.metrics import job_with_steps
from tests.support.stack import Stack

RUNS = 5
# From following a link until the frame after the one in which every chart has its canvas.
_TIME_TO_DRAW = """async (route) => {
    const frame = () => new Promise(requestAnimationFrame);
    const charts = (selector) => document.querySelectorAll(selector).length;
    location.hash = "#/keys";
    while (charts(".chart")) await frame();
    const began = performance.now();
    location.hash = route;
    while (!charts(".chart") || charts(".chart canvas") < charts(".chart")) await frame();
    await frame();
    return (performance.now() - began) / 1000;
}"""


def say(what: str, measure: Callable[[], float]) -> None:
    times = [measure() for _ in range(RUNS)]
    print(f"{what}: median {statistics.median(times):.3f} s, most {max(times):.3f} s")


def time_to_draw(page: Page, route: str) -> float:
    return page.evaluate(_TIME_TO_DRAW, f"#/{route}")


def time_requests(stack: Stack, path: str, queries: list[dict[str, int]]) -> float:
    began = time.monotonic()
    for query in queries:
        stack.get(path, **query)
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps, noise = parser.parse_args().steps, random.Random(0).random
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.start("api")
        losses = ([step**-0.2 + noise() / 10 for step in range(1, steps + 1)] for _ in range(4))
        ids = [job_with_steps(stack, each) for each in losses]
        job = f"jobs/{ids[0]}"
        with chromium() as browser:
            page = browser.new_page()
            page.goto(stack.url)
            sign_in(page, stack)
            say("One job, drawn", lambda: time_to_draw(page, job))
            say("Four jobs, drawn", lambda: time_to_draw(page, f"compare?jobs={','.join(ids)}"))
        width = stack.get(f"/{job}/curves")["width"]
        end = [{"after": (steps - 1) // width * width, "width": width}]
        say("A live update's request", lambda: time_requests(stack, f"/{job}/curves", end))
        pages = [{"after": after, "limit": 10_000} for after in range(0, steps, 10_000)]
        say("Paging through /metrics", lambda: time_requests(stack, f"/{job}/metrics", pages))


if __name__ == "__main__":
    main()
