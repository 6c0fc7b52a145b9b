"""The API's start, and what a plan costs as the data grows, on a running service.

    python -m benchmarks.service [--data rows.jsonl] [--megabytes 100 1000]

Without --data it makes up 2,000 rows about as long as GSM8K's. Large files repeat those rows.
"""

import argparse
import json
import random
import re
import statistics
import tempfile
import threading
import time
from pathlib import Path

import httpx
import psutil

from tests.support.servers import wait_for
from tests.support.stack import Stack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def made_up_rows() -> bytes:
    words = re.findall(r"[a-z]+", (Path(__file__).parents[1] / "README.md").read_text())
    draw = random.Random(0).choices
    rows = (
        {"prompt": " ".join(draw(words, k=50)), "completion": " ".join(draw(words, k=70))}
        for _ in range(2000)
    )
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def peak_megabytes(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6


def time_plan(stack: Stack, file_id: str) -> tuple[float, int]:
    began = time.monotonic()
    answer = stack.http.post("/plans", json={"model": MODEL, "data": {"train": file_id}})
    while answer.status_code == 202:
        time.sleep(0.5)
        answer = stack.http.get(f"/plans/{answer.json()['id']}")
    return time.monotonic() - began, answer.raise_for_status().json()["rows"]["read"]


def time_api_start(stack: Stack) -> float:
    began = time.monotonic()
    httpx.get(f"{stack.start('api').url}/healthz").raise_for_status()
    seconds = time.monotonic() - began
    stack.stop("api")
    return seconds


def small_plans(stack: Stack, file_id: str) -> None:
    def say(when: str) -> None:
        times, rows = zip(*(time_plan(stack, file_id) for _ in range(5)), strict=True)
        median = statistics.median(times)
        print(f"Plan of {rows[0]} rows, {when}: median {median:.2f} s, most {max(times):.2f} s")

    say("idle")
    job_id = stack.submit({"model": MODEL, "data": {"train": file_id, "eval_fraction": 0}})
    stack.wait_for_step(job_id, 1)
    say("while a job trains")
    stack.post(f"/jobs/{job_id}/cancel")
    stack.wait_until_idle()


def large_plan(stack: Stack, rows: bytes, megabytes: int) -> None:
    with tempfile.TemporaryFile() as file:
        file.writelines(rows for _ in range(round(megabytes * 1e6 / len(rows))))
        file_id = stack.upload(file)
    results, planner_peak, processor = [], 0.0, 0.0
    plan = threading.Thread(target=lambda: results.append(time_plan(stack, file_id)))
    plan.start()
    [planner] = wait_for(stack.stage_processes, "the planner")
    while plan.is_alive():
        try:
            planner_peak = peak_megabytes(planner.pid)
            processor = sum(planner.cpu_times()[:2])
        except (OSError, TypeError, psutil.Error):
            break  # it has ended
        plan.join(0.2)
    plan.join()
    seconds, count = results[0]
    print(
        f"Plan of {megabytes} MB ({count:,} rows): {seconds:.0f} s, "
        f"{processor:.0f} s of processor time; peak memory: "
        f"API {peak_megabytes(stack.processes['api'].pid):.0f} MB, "
        f"planner {planner_peak:.0f} MB"
    )
    stack.http.delete(f"/files/{file_id}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a JSONL file")
    parser.add_argument("--megabytes", type=int, nargs="*", default=[100, 1000])
    parser.add_argument("--large-only", action="store_true", help="needs no weights")
    arguments = parser.parse_args()
    rows = arguments.data.read_bytes() if arguments.data else made_up_rows()
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        starts = [time_api_start(stack) for _ in range(5)]
        print(f"API start: first {starts[0]:.2f} s, median {statistics.median(starts):.2f} s")
        stack.start("api").start("worker")
        file_id = stack.upload(rows)
        time_plan(stack, file_id)  # the model's files come into the cache
        if not arguments.large_only:
            small_plans(stack, file_id)
        print(f"API peak memory so far: {peak_megabytes(stack.processes['api'].pid):.0f} MB")
        for megabytes in arguments.megabytes:
            large_plan(stack, rows, megabytes)


if __name__ == "__main__":
    main()
