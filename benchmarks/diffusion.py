"""Masked diffusion on a real encoder, through the service: held-out loss, and a few samples.

python -m benchmarks.diffusion INSTRUCTIONS.json [--model NAME] [--steps 120]
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.algorithms import describe
from tests.support.stack import Stack


def spec(model: str, file_id: str, steps: int) -> dict:
    return {
        "model": model,
        "algorithm": {"name": "diffusion", "eval_draws": 2},
        "data": {"train": file_id, "max_eval_rows": 50},
        "training": {"max_steps": steps, "eval_every": steps},
        "evaluation": {"answers": 4},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("instructions", type=Path)
    parser.add_argument("--model", default="answerdotai/ModernBERT-base")
    parser.add_argument("--steps", type=int, default=120)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        file_id = stack.start("serve", devices=None).upload(arguments.instructions.read_bytes())
        job = stack.succeed(stack.submit(spec(arguments.model, file_id, arguments.steps)), 7200)
        print(describe(stack, job))
        for pair in stack.get(f"/jobs/{job['id']}/report")["answers"]:
            print(f"{pair['prompt']!r}: {pair['before']['text']!r} -> {pair['after']['text']!r}")


if __name__ == "__main__":
    main()
