"""Each algorithm on a real model, through the service: a held-out figure before and after.

    python -m benchmarks.algorithms PAIRS.json [--only dpo grpo] [--default-rates]

PAIRS.json is a JSON array of preference pairs. Its first 160 train, and its last 50 are held out.
RL learns to answer "Pick one: 3 or 7?" with a bare choice, and is measured on unseen numbers.
"""

import argparse
import json
import random
import tempfile
from itertools import permutations
from pathlib import Path

from tests.support.stack import Stack
from tests.support.tiny import jsonl

DECODER, ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilbert-base-uncased"
BARE_CHOICE = {"type": "regex", "pattern": "{first}|{second}", "full_match": True}


def specs(stack: Stack, pairs: list[dict]) -> dict[str, dict]:
    def data(train: list[dict], held_out: list[dict]) -> dict:
        return {"train": stack.upload(jsonl(train)), "eval": stack.upload(jsonl(held_out))}

    def job(model: str, algorithm: str | dict, files: dict, rows: int, rate: float) -> dict:
        training = {"max_steps": 20, "batch_size": rows, "learning_rate": rate, "eval_every": 20}
        return {"model": model, "algorithm": algorithm, "data": files, "training": training}

    numbers = random.Random(0).sample(list(permutations(range(10), 2)), 90)
    prompts = [{"prompt": f"Pick one: {a} or {b}?", "first": a, "second": b} for a, b in numbers]
    judged, choices = data(pairs[:160], pairs[-50:]), data(prompts[:40], prompts[40:])
    online = {"graders": [BARE_CHOICE], "group_size": 8, "max_new_tokens": 8}
    return {
        "dpo": job(DECODER, "dpo", judged, 8, 1e-4),
        "kto": job(DECODER, "kto", judged, 8, 1e-4),
        "reward": job(ENCODER, "reward", judged, 8, 5e-4),
    } | {
        name: job(DECODER, online | {"name": name}, choices, 2, 5e-4)
        for name in ("grpo", "rloo", "ppo")
    }


def describe(stack: Stack, job: dict) -> str:
    report = stack.get(f"/jobs/{job['id']}/report")
    stages = [
        event["data"] for event in stack.items(job["id"], "events") if event["type"] == "stage"
    ]
    figures = {"loss": report["held_out"]} | report["measures"]
    shown = [
        f"{name} {figures[name]['before']:.3f} -> {figures[name]['after']:.3f}"
        for name in ("loss", "accuracy", "reward")
        if figures.get(name)
    ]
    peak = max(stage["peak_memory_bytes"] for stage in stages)
    ratio = job["plan"]["memory_bytes"] / peak
    return (
        f"{', '.join(shown)}; {report['verdict']}; {stages[0]['seconds']:.0f} s to load and "
        f"train; peak {peak / 2**30:.2f} GiB, estimate / peak {ratio:.2f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--only", nargs="*")
    parser.add_argument("--default-rates", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.start("serve", devices=None)
        for name, spec in specs(stack, json.loads(arguments.pairs.read_bytes())).items():
            if arguments.default_rates:
                del spec["training"]["learning_rate"]
            if name in (arguments.only or [name]):
                job = stack.wait(stack.submit(spec), seconds=3600)
                print(f"{name}: {job['error'] or describe(stack, job)}", flush=True)


if __name__ == "__main__":
    main()
