"""The plan's memory estimate against the measured peak, on a seeded sample of a grid.

    python -m benchmarks.memory [--cases 24] [--seed 0]

Each case runs through the real service. On a CPU the peak is the largest resident memory of any
stage of the job. On a GPU it is the most that NVML sees in use during three steps of training.
"""

import argparse
import itertools
import json
import random
import tempfile
from pathlib import Path

from tests.support.memory_cases import METHODS, MOST_OVER, MOST_UNDER, Case, measure
from worker.devices.discovery import find_devices

GRIDS = {
    "cpu": (
        [
            "llama-135m",
            "qwen3-60m",
            "gemma2-50m",
            "gpt2-82m",
            "phi3-100m",
            "qwen3.5-90m",
            "qwen3-moe-140m",
        ],
        [(64, 2), (128, 4), (256, 4), (512, 1), (1024, 1)],
    ),
    "cuda": (
        ["qwen3-0.6b", "llama-1b", "gemma2-2b", "qwen3-moe-1b", "llama-8b"],
        [(256, 4), (512, 8), (1024, 2), (2048, 4), (4096, 1)],
    ),
}


def sample(kind: str, count: int, seed: int) -> list[Case]:
    models, batches = GRIDS[kind]
    grid = [
        Case(model, method, *batch, checkpointing)
        for model, method, batch, checkpointing in itertools.product(
            models, METHODS, batches, (False, True)
        )
        if (model, method) != ("llama-8b", "full")  # it fits on no single GPU
    ]
    return sorted(random.Random(seed).sample(grid, count))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    device = find_devices(None)[0]
    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        cases = sample(device.kind, arguments.cases, arguments.seed)
        for case, estimate, peak in measure(cases, device.kind, Path(folder)):
            ratios.append(estimate / peak)
            row = {
                "estimate_mib": estimate >> 20,
                "peak_mib": peak >> 20,
                "ratio": round(ratios[-1], 3),
            }
            print(json.dumps(case._asdict() | row), flush=True)
    within = sum(MOST_UNDER <= ratio <= MOST_OVER for ratio in ratios)
    print(
        f"{device.name}: estimate / peak is {min(ratios):.2f} to {max(ratios):.2f}; {within} of "
        f"{len(ratios)} cases lie within {MOST_UNDER} to {MOST_OVER}."
    )


if __name__ == "__main__":
    main()
