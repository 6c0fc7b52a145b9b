"""The processor time that the API spends on one poll, beside an earlier release's in the same run.

    git worktree add ../earlier 651d68e
    python -m benchmarks.polling --earlier ../earlier

The earlier release trains the jobs, and each API reads its own copy of them, in turns.
"""

import argparse
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import psutil

from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl, make_model

ROOT = Path(__file__).parents[1]
ROUNDS, SECONDS_A_ROUND = 5, 0.3


def store_jobs(folder: Path, source: Path) -> dict[str, str]:
    """Leaves a finished and a queued job in a new home. Returns the paths to poll, by name."""
    with Stack(folder, PYTHONPATH=str(source)) as stack:
        stack.start("api").start("worker")
        spec = {
            "model": str(make_model(folder / "model")),
            "data": {"train": stack.upload(jsonl(echo_rows(40)))},
            "training": {"max_steps": 20, "batch_size": 2},
        }
        finished = stack.succeed(stack.submit(spec), 600)["id"]
        [worker] = stack.get("/workers")["data"]
        stack.post(f"/workers/{worker['id']}/drain")
        patterns = [{"type": "regex", "pattern": f"(answer|result) {n}: \\d+"} for n in range(32)]
        algorithm = {"name": "grpo", "graders": patterns, "max_new_tokens": 4}
        queued = [stack.submit(spec), stack.submit(spec | {"algorithm": algorithm})]
        for job_id in queued:
            stack.wait_for_status(job_id, "queued")
        stack.stop("worker")
        stack.stop("api")
    return {
        "A finished job": f"/jobs/{finished}",
        "A queued job": f"/jobs/{queued[0]}",
        "A queued job with 32 regex graders": f"/jobs/{queued[1]}",
        "20 steps of metrics": f"/jobs/{finished}/metrics?limit=20",
        "A job's events": f"/jobs/{finished}/events",
        "The queue": "/queue",
    }


def poll_for_a_round(stack: Stack, path: str) -> tuple[float, int]:
    """Returns the API's processor seconds, in all of its threads, and the number of polls."""
    api, polls = psutil.Process(stack.processes["api"].pid), 0
    began = sum(api.cpu_times()[:2])
    while (seconds := sum(api.cpu_times()[:2]) - began) < SECONDS_A_ROUND:
        stack.http.get(path).raise_for_status()
        polls += 1
    return seconds, polls


def compare(stored: Path, paths: dict[str, str], sources: list[Path]) -> None:
    """Prints each path's milliseconds for each source, and the ratio of the first to the last."""
    with ExitStack() as cleanup:
        stacks = []
        for source in sources:
            folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
            shutil.copytree(stored / "home", folder / "home")
            stacks.append(cleanup.enter_context(Stack(folder, PYTHONPATH=str(source))).start("api"))
        for name, path in paths.items():
            for stack in stacks:
                stack.http.get(path).raise_for_status()  # the first poll compiles its queries
            rounds = [[poll_for_a_round(stack, path) for stack in stacks] for _ in range(ROUNDS)]
            costs = [
                1000 * sum(seconds for seconds, _ in own) / sum(polls for _, polls in own)
                for own in zip(*rounds, strict=True)
            ]
            figures = " | ".join(f"{cost:.1f}" for cost in costs)
            print(f"| {name} | {figures} | {costs[0] / costs[-1]:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", type=Path, required=True, help="a checkout to compare with")
    earlier = parser.parse_args().earlier.resolve()
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), store_jobs(Path(folder), earlier), [earlier, ROOT])


if __name__ == "__main__":
    main()
