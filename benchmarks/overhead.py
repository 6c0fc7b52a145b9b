"""Measures what the service adds to a job's training steps, within one run.

    python -m benchmarks.overhead [--data ROWS.jsonl] [--steps 30] [--plan-first]

The fixed part is the time before the first step and after the last: planning, loading, the
exports, the report and the check. It does not grow with the steps, so `--steps 2` is enough for it.
The running part is the pauses between steps, and the processor time of the API and the worker
while a client polls the job.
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
PACE_STEPS = 20  # `tokens_per_second` is a mean over this many steps


def step_seconds(metrics: list[dict]) -> list[float]:
    seconds: list[float] = []
    for at, step in enumerate(metrics):
        first = max(at + 1 - PACE_STEPS, 0)
        tokens = sum(earlier["tokens"] for earlier in metrics[first : at + 1])
        seconds.append(tokens / step["tokens_per_second"] - sum(seconds[first:]))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="JSON lines of a prompt and its completion")
    parser.add_argument("--steps", type=int, default=30, help="at least 2")
    parser.add_argument("--plan-first", action="store_true", help="plan before submitting")
    arguments = parser.parse_args()
    count = 8 * arguments.steps
    rows = read_rows(arguments.data, count) if arguments.data else make_rows(count)
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.start("serve", devices=None)
        file_id = stack.upload(jsonl({"prompt": p, "completion": c} for p, c in rows))
        data, training = {"train": file_id, "eval_fraction": 0}, {"checkpoint_every": 10}
        spec = {"model": MODEL, "data": data, "training": training}
        stack.get("/modules", model=MODEL)  # This waits for the worker's one-off imports.
        if arguments.plan_first:
            stack.post("/plans", json=spec)
        submitted, job_id = time.monotonic(), stack.submit(spec)
        began, used = wait_for_step(stack, job_id, 1)
        stopped, used_in_all = wait_for_step(stack, job_id, arguments.steps)
        job, ended = stack.succeed(job_id), time.monotonic()
        first, *later = step_seconds(stack.items(job_id, "metrics"))
        stages = [event["data"] for event in stack.events(job_id, "stage")]
    before, after, stepping = began - first - submitted, ended - stopped, sum(later)
    cores, peak = len(psutil.Process().cpu_affinity()), max(s["peak_memory_bytes"] for s in stages)
    each_stage = ", ".join(f"{stage['stage']} {stage['seconds']:.1f} s" for stage in stages)
    print(
        f"Fixed part: {before + after:.1f} s, of which {before:.1f} s before the first step and "
        f"{after:.1f} s after the last. It equals {(before + after) / stepping * len(later):.1f} "
        "steps.\n"
        f"Stages, steps included: {each_stage}.\n"
        f"Steps after the first: {stepping:.1f} s. Pauses between them: "
        f"{(stopped - began) / stepping - 1:.1%} of that. The service's processor time: "
        f"{(used_in_all - used) / stepping / cores:.1%} of {cores} cores.\n"
        f"Memory estimate / peak: {job['plan']['memory_bytes'] / peak:.2f}"
    )


def wait_for_step(stack: Stack, job_id: str, wanted: int) -> tuple[float, float]:
    """Returns when the step was done, and the service's processor time until then."""
    while True:
        job = stack.get(f"/jobs/{job_id}")
        assert not job["error"], job["error"]
        step = job["progress"]["step"]
        if step >= wanted:
            return time.monotonic(), service_seconds(stack)
        time.sleep(0.2 if step == wanted - 1 else 2)


def service_seconds(stack: Stack) -> float:
    stages = stack.stage_processes()
    return sum(sum(p.cpu_times()[:2]) for p in stack.descendants() if p not in stages)


if __name__ == "__main__":
    main()
