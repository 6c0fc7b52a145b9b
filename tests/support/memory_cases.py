"""Running jobs through the service, to compare each plan's memory estimate with the peak."""

import multiprocessing
import random
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pynvml

from tests.support.shapes import write_model
from tests.support.stack import Stack
from tests.support.tiny import WORDS, jsonl

MOST_UNDER, MOST_OVER = 0.95, 1.2
STEPS = 3
METHODS = {"lora": {}, "qlora": {"quantization": "nf4"}, "full": {"lora": None}}


class Case(NamedTuple):
    model: str
    method: str
    length: int
    batch: int
    checkpointing: bool


def measure(cases: list[Case], kind: str, folder: Path) -> Iterator[tuple[Case, int, int]]:
    """Yields each case with its estimate and its peak. Prints and skips those that do not fit."""
    with Stack(folder) as stack:
        stack.start("serve", devices="cpu" if kind == "cpu" else "0")
        # In a process of its own, so that it leaves nothing on the GPU.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for name in {case.model for case in cases}:
                pool.submit(write_model, name, folder / name).result()
        for case in cases:
            job_id = stack.submit(_spec(case, kind, folder, stack.upload(_rows(case))))
            job = stack.wait(job_id, lambda job: job["plan"])
            if job["error"] and job["error"]["code"] == "does_not_fit":
                print(f"{case} is refused: {job['error']['message']}")
                continue
            peak = _cpu_peak(stack, job_id) if kind == "cpu" else _gpu_peak(stack, job_id)
            stack.http.delete(f"/jobs/{job_id}")
            yield case, job["plan"]["device"]["uncorrected_memory_bytes"], peak


def _rows(case: Case) -> bytes:
    """Returns rows of unequal length, some too long, so that micro-batches differ in shape."""
    draw = random.Random(0)

    def words(least: float, most: float) -> str:
        return " ".join(draw.choices(WORDS, k=int(case.length * draw.uniform(least, most))))

    # No more than will be trained: the estimate is for the longest rows of the file.
    rows = range(STEPS * 2 * case.batch)
    return jsonl([{"prompt": words(0.1, 0.3), "completion": words(0.1, 1.1)} for _ in rows])


def _spec(case: Case, kind: str, folder: Path, file_id: str) -> dict:
    training = {
        "max_steps": STEPS if kind == "cpu" else 10**6,
        "max_length": case.length,
        "batch_size": 2 * case.batch,
        "micro_batch_tokens": case.length * case.batch,
        "activation_checkpointing": case.checkpointing,
        "keep_checkpoints": 1,
        "checkpoint_every": 10**6,
    }
    data = {"train": file_id, "eval_fraction": 0}
    return {"model": str(folder / case.model), "data": data, "training": training} | METHODS[
        case.method
    ]


def _cpu_peak(stack: Stack, job_id: str) -> int:
    stack.succeed(job_id, seconds=900)
    stages = [event["data"] for event in stack.items(job_id, "events") if event["type"] == "stage"]
    return max(stage["peak_memory_bytes"] for stage in stages)


def _gpu_peak(stack: Stack, job_id: str) -> int:
    pynvml.nvmlInit()
    gpu, used = pynvml.nvmlDeviceGetHandleByIndex(0), []

    def has_trained(job: dict) -> bool:
        used.append(pynvml.nvmlDeviceGetMemoryInfo(gpu).used)
        return job["progress"]["step"] >= STEPS

    job = stack.wait(job_id, has_trained, seconds=600)
    assert job["status"] == "running", job["error"]
    stack.post(f"/jobs/{job_id}/cancel")
    stack.wait_until_idle()
    return max(used)
