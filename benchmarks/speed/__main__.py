"""Tunery's core against TRL on the same rows, model and batch size: time, peak memory and loss.

    python -m benchmarks.speed [--model ID | --shape llama-8b] [--data ROWS.jsonl] [--only sft]

Each trainer has its own process, and they take their steps in turns, so that a slow spell of the
machine falls on all alike. The first step warms up. TRL runs at its defaults, and without
activation checkpointing at each of `--micro-batches`; the fastest of those is its best.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.speed.arithmetic import matmul_rate
from benchmarks.speed.workload import ALGORITHMS, Workload, make_rows, read_rows
from core.planning.downloads import download_weights
from core.protocol.tasks import JobTask
from tests.support.shapes import SHAPES, write_model
from worker.process.environment import stage_environment

BEST_ON_A_CPU = {"sft": [1, 2], "dpo": [1, 2], "grpo": [2]}
Steps = list[dict[str, float]]


def race(task: JobTask, names: list[str]) -> tuple[dict[str, Steps], list[float]]:
    """Each contender's steps, and the matmul rate beside each of Tunery's."""
    file = task.job_folder / "task.json"
    file.write_text(task.model_dump_json())
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[:1]
    ours = stage_environment(card if task.plan.device.kind == "cuda" else [])
    theirs = os.environ | {n: v for n, v in ours.items() if n.startswith(("HF_", "CUDA_"))}
    steps: dict[str, Steps] = {name: [] for name in names}
    rates = []
    with ExitStack() as stack:
        children = {}
        for name in names:
            log = stack.enter_context((task.job_folder / f"{name}.log").open("w"))
            command = [sys.executable, "-m", "benchmarks.speed.contenders", str(file), name]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            child = subprocess.Popen(command, env=ours if name == "tunery" else theirs, **pipes)
            children[name] = stack.enter_context(child)
        for _ in range(task.plan.steps):
            before = matmul_rate(task.plan)
            for name, child in children.items():
                child.stdin.write(b"\n")
                child.stdin.flush()
                if not (line := child.stdout.readline()):
                    sys.exit(f"{name} failed:\n{file.with_name(f'{name}.log').read_text()[-3000:]}")
                steps[name].append(json.loads(line))
                if name == "tunery":
                    rates.append((before + matmul_rate(task.plan)) / 2)
    return steps, rates


def describe(task: JobTask, steps: dict[str, Steps], rates: list[float]) -> None:
    ours, training = steps["tunery"], task.plan.spec.training
    shares = [s["operations"] / s["seconds"] / rate for s, rate in zip(ours, rates, strict=True)]
    print(
        f"\n{task.plan.spec.algorithm.name}, {training.batch_size} a step, {task.plan.dtype}, "
        f"{training.micro_batch_tokens} tokens a pass: {median(shares[1:]):.0%} of a matmul rate "
        f"of {median(rates) / 1e9:.0f} GFLOP/s; memory estimate / peak "
        f"{task.plan.memory_bytes / ours[-1]['peak']:.2f}\n"
    )
    print("| | s a step | Time / Tunery's (range) | Peak GiB | Peak / Tunery's | Mean loss |")
    print("|---|---|---|---|---|---|")
    for name, own in steps.items():
        ratios = [a["seconds"] / b["seconds"] for a, b in zip(own[1:], ours[1:], strict=True)]
        labels = {"tunery": "Tunery", "defaults": "TRL at its defaults"}
        print(
            f"| {labels.get(name, f'TRL, micro-batches of {name}')} "
            f"| {median(step['seconds'] for step in own[1:]):.2f} "
            f"| {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {own[-1]['peak'] / 2**30:.2f} | {own[-1]['peak'] / ours[-1]['peak']:.2f} "
            f"| {mean(step['loss'] for step in own):.4f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=SHAPES, help="a random model in place of --model")
    parser.add_argument("--data", type=Path, help="JSON lines of a prompt and its reply")
    parser.add_argument("--only", nargs="+", choices=ALGORITHMS, default=list(ALGORITHMS))
    parser.add_argument("--steps", type=int, default=3, help="that are timed")
    parser.add_argument("--scale", type=int, default=1, help="times the usual rows a step")
    parser.add_argument("--micro-batches", type=int, nargs="*")
    parser.add_argument("--no-defaults", action="store_true", help="leave out TRL at its defaults")
    arguments = parser.parse_args()
    count = 8 * arguments.scale * (arguments.steps + 1) + 1
    rows = read_rows(arguments.data, count) if arguments.data else make_rows(count)
    model = (
        str(Path(arguments.model).resolve()) if Path(arguments.model).is_dir() else arguments.model
    )
    is_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if is_gpu else f"CPU, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as folder:
        if arguments.shape:
            model = f"{folder}/{arguments.shape}"
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:  # leaves nothing on a GPU
                pool.submit(write_model, arguments.shape, Path(model)).result()
        for name in arguments.only:
            workload = Workload(model, name, rows, arguments.steps + 1, arguments.scale)
            task = workload.plan(Path(folder) / name)
            download_weights(task.plan)
            sizes = arguments.micro_batches
            if sizes is None:
                sizes = (
                    [(4 if name == "dpo" else 8) * arguments.scale]
                    if is_gpu
                    else BEST_ON_A_CPU[name]
                )
            names = ["tunery", *map(str, sizes), *["defaults"] * (not arguments.no_defaults)]
            describe(task, *race(task, names))


if __name__ == "__main__":
    main()
