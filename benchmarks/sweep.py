"""Runs one grid of six learning rates twice: with successive halving, and with every trial in full.

    python -m benchmarks.sweep [--steps 16]

It shows whether the two find the same winner, and what share of the steps halving takes.
"""

import argparse
import tempfile
from pathlib import Path

from tests.support.stack import Stack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATE = "training.learning_rate"
RATES = [3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16, help="the steps of each trial's full run")
    steps = parser.parse_args().steps
    spec = {
        "model": MODEL,
        "data": {"train": {"sample": "tickets"}, "eval_fraction": 0.08},
        "training": {"max_steps": steps, "batch_size": 4, "eval_every": steps},
        "evaluation": {"answers": 0, "general_text": False},
        "exports": ["adapter"],
    }
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        client = stack.start("serve", devices=None).client()
        for stop_early in (True, False):
            submitted = client.submit_sweep(spec, {RATE: RATES}, stop_early=stop_early)
            sweep = client.wait_for_sweep(submitted)
            title = "Successive halving" if stop_early else "The full grid"
            print(f"{title}: {sweep.steps_trained} of {sweep.full_grid_steps} steps")
            for trial in sweep.trials:
                print(f"  {trial.settings[RATE]:g}: {trial.value:.4f} at step {trial.step}")
            for finding in sweep.findings:
                print(f"  {finding.message}", flush=True)


if __name__ == "__main__":
    main()
