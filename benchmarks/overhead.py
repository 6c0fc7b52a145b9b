"""What the service adds to a job of about five minutes, within one run.

    python -m benchmarks.overhead [--data ROWS.jsonl] [--steps 30]

Two whole runs on one machine differ by more than this, so the parts are timed: the pauses between
steps, and the processor time of the API and the worker while a client polls the job.
"""

import argparse
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.speed.workload import make_rows, read_rows
from tests.support.stack import Stack
from tests.support.tiny import jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PACE_STEPS = 20  # that `tokens_per_second` is a mean over


def step_seconds(metrics: list[dict]) -> list[float]:
    seconds: list[float] = []
    for at, step in enumerate(metrics):
        first = max(at + 1 - PACE_STEPS, 0)
        tokens = sum(earlier["tokens"] for earlier in metrics[first : at + 1])
        seconds.append(tokens / step["tokens_per_second"] - sum(seconds[first:]))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSON lines of a prompt and its reply")
    parser.add_argument("--steps", type=int, default=30)
    arguments = parser.parse_args()
    count = 8 * arguments.steps
    rows = read_rows(arguments.data, count) if arguments.data else make_rows(count)
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.start("serve", devices=None)
        file_id = stack.upload(jsonl({"prompt": p, "completion": c} for p, c in rows))
        data, training = {"train": file_id, "eval_fraction": 0}, {"checkpoint_every": 10}
        job_id = stack.submit({"model": MODEL, "data": data, "training": training})
        submitted, marks = time.monotonic(), {}
        while len(marks) < 2:
            job = stack.get(f"/jobs/{job_id}")
            assert not job["error"], job["error"]
            step = job["progress"]["step"]
            if step >= (arguments.steps if marks else 1):
                marks[step] = time.monotonic(), service_seconds(stack)
            time.sleep(0.2 if step in (0, arguments.steps - 1) else 2)
        job, ended = stack.succeed(job_id), time.monotonic()
        first, *later = step_seconds(stack.items(job_id, "metrics"))
        peak = max(event["data"]["peak_memory_bytes"] for event in stack.events(job_id, "stage"))
    (began, used), (stopped, used_in_all), stepping = *marks.values(), sum(later)
    cores = len(psutil.Process().cpu_affinity())
    print(
        f"Steps after the first: {stepping:.1f} s. Pauses between them: "
        f"{(stopped - began) / stepping - 1:.1%} of that. The service's processor time: "
        f"{(used_in_all - used) / stepping / cores:.1%} of {cores} cores.\n"
        f"Before the first step: {began - first - submitted:.1f} s. After the last: "
        f"{ended - stopped:.1f} s. Memory estimate / peak: {job['plan']['memory_bytes'] / peak:.2f}"
    )


def service_seconds(stack: Stack) -> float:
    stages = stack.stage_processes()
    return sum(sum(p.cpu_times()[:2]) for p in stack.descendants() if p not in stages)


if __name__ == "__main__":
    main()
