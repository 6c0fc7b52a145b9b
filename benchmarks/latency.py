"""From submitting a job to its first step, against a cold TRL script; and from one job to the next.

python -m benchmarks.latency [--model HUB_ID] [--rounds 3]

Without --model it uses a tiny random one, which leaves the overheads alone to be seen.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import psutil

from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl, make_model

TRL_SCRIPT = """
import os, sys
import torch
from datasets import load_dataset
from peft import LoraConfig
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

class FirstStep(TrainerCallback):
    def on_step_end(self, *_, **__):
        os._exit(0)

model, data, folder = sys.argv[1:]
SFTTrainer(
    model,
    SFTConfig(folder, bf16=torch.cuda.is_available(), disable_tqdm=True),
    train_dataset=load_dataset("json", data_files=data, split="train", cache_dir=folder),
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
    callbacks=[FirstStep()],
).train()
sys.exit("no step was made")
"""
ROWS = jsonl(
    {
        "prompt": [{"role": "user", "content": row["prompt"]}],
        "completion": [{"role": "assistant", "content": row["completion"]}],
    }
    for row in echo_rows(100)
)


def trl_to_first_step(model: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder) / "rows.jsonl").write_bytes(ROWS)
        began = time.monotonic()
        command = [sys.executable, "-c", TRL_SCRIPT, model, data, folder]
        subprocess.run(command, check=True, capture_output=True)
        return time.monotonic() - began


def tunery_to_first_step(stack: Stack, model: str) -> float:
    """Returns the seconds from upload until the API shows a step. No rows are held out."""
    began = time.monotonic()
    data = {"train": stack.upload(ROWS), "eval_fraction": 0}
    job_id = stack.submit({"model": model, "data": data, "training": {"epochs": 100}})
    while not stack.get(f"/jobs/{job_id}/metrics", limit=1)["data"]:
        assert time.monotonic() - began < 600, stack.get(f"/jobs/{job_id}")["error"]
        time.sleep(0.1)
    seconds = time.monotonic() - began
    stack.post(f"/jobs/{job_id}/cancel")
    stack.wait_until_idle()
    return seconds


def hand_overs(stack: Stack, model: str, jobs: int) -> list[float]:
    """Returns the gaps, in seconds, between one job's last process and the next job's first."""
    worker = f"/workers/{stack.get('/workers')['data'][0]['id']}"
    stack.post(f"{worker}/drain")
    spec = {"model": model, "data": {"train": stack.upload(ROWS)}, "training": {"max_steps": 2}}
    queued = [stack.wait_for_status(stack.submit(spec), "queued")["id"] for _ in range(jobs)]
    stack.wait_until_idle()
    [server] = [
        each for each in stack.descendants() if "worker.process.forkserver" in each.cmdline()
    ]
    stack.post(f"{worker}/resume")
    lives = _lives_of_stages(server, 3 * jobs)
    assert all(stack.succeed(job_id)["attempts"] == 1 for job_id in queued)
    return [after[0] - before[1] for before, after in pairwise(lives)][2::3]


def _lives_of_stages(server: psutil.Process, count: int) -> list[list[float]]:
    """Returns when each stage's process was first and last seen.

    Stages are the grandchildren of the fork server: each runs under a keeper process.
    """

    def children(pid: object) -> list[str]:
        try:
            return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        except OSError:
            return []

    lives: dict[str, list[float]] = {}
    deadline = time.monotonic() + 600
    while len(lives) < count and (now := time.monotonic()) < deadline:
        for pid in (stage for keeper in children(server.pid) for stage in children(keeper)):
            lives.setdefault(pid, [now, now])[1] = now
        time.sleep(0.005)
    return list(lives.values())


def restart(stack: Stack, model: str) -> tuple[float, float]:
    """Kills every process and restarts the service.

    Returns the seconds until the job has a device again, and until its next step.
    """
    spec = {"model": model, "data": {"train": stack.upload(ROWS)}}
    job_id = stack.submit(spec | {"training": {"max_steps": 10**6, "checkpoint_every": 10}})
    stack.wait_for_step(job_id, 15)
    for process in stack.descendants():
        process.kill()
    began = time.monotonic()
    stack.start("serve").wait(job_id, lambda job: job["attempts"] == 2)
    claimed = time.monotonic() - began
    job = stack.wait(job_id, lambda job: job["progress"]["stage"] == "training")
    stack.wait_for_step(job_id, job["progress"]["step"] + 1)
    return claimed, time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model")
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        model = given.model or str(make_model(Path(folder) / "model"))
        tunery_to_first_step(stack.start("serve"), model)  # the worker imports; the caches fill
        rounds = [
            (tunery_to_first_step(stack, model), trl_to_first_step(model))
            for _ in range(given.rounds)
        ]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        print(f"First step: Tunery {ours:.1f} s, TRL {theirs:.1f} s, ratio {ours / theirs:.2f}")
        print("Rounds:", ", ".join(f"{a:.1f} / {b:.1f}" for a, b in rounds))
        if given.model is None:
            gaps = hand_overs(stack, model, 8)
            print(f"Hand-over: median {statistics.median(gaps):.2f} s, most {max(gaps):.2f} s")
            print(
                "Restart: on a device in {:.1f} s, stepping in {:.1f} s".format(
                    *restart(stack, model)
                )
            )


if __name__ == "__main__":
    main()
