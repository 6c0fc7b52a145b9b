"""Makes the archive of a home folder with one finished job and several paused ones.

It runs the service from a checkout of a release, and is needed once for each format version:

    git worktree add ../release 651d68e
    python -m tests.e2e.released_homes.make ../release tests/e2e/released_homes/version-1.tar.xz
"""

import argparse
import json
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.released_home import new_folder, pack
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl, make_model, pair_rows

TRAINING = {"max_steps": 40, "batch_size": 5, "learning_rate": 2e-3, "eval_every": 20}
PAUSE_AFTER_STEP = 12
LORA = {"r": 2, "alpha": 4}
RL = {"group_size": 2, "max_new_tokens": 4, "beta": 0.05}
# It gives every completion one score once the test has made the file `flat`.
GRADER = """from pathlib import Path

def grade(answer):
    return 0 if Path(__file__).with_name("flat").exists() else len(answer.text) % 3
"""
# The constant part of the reward is what PPO's value head has learnt by the pause.
PPO_GRADERS = ["similarity", {"type": "length", "min": 1, "weight": 5}]
PAUSED = {
    "sft lora": {"algorithm": "sft", "lora": LORA | {"dropout": 0.1}},
    "dpo on the finished job": {"algorithm": "dpo"},
    "kto full": {"algorithm": "kto", "lora": None},
    "reward lora": {"algorithm": "reward", "lora": LORA},
    "diffusion lora": {"algorithm": {"name": "diffusion", "reply_length": 8}, "lora": LORA},
    "grpo lora": {
        "algorithm": {"name": "grpo", "graders": [{"type": "python", "plugin": "thirds"}], **RL},
        "lora": LORA,
    },
    "ppo full": {"algorithm": {"name": "ppo", "graders": PPO_GRADERS, **RL}, "lora": None},
}
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}


def pause_midway(stack, job_id):
    """Steps are so quick that the job must stand still until its worker knows of the pause."""
    while stack.get(f"/jobs/{job_id}")["progress"]["step"] < PAUSE_AFTER_STEP:
        assert stack.get(f"/jobs/{job_id}")["error"] is None
        time.sleep(0.02)
    stages = [
        process
        for process in stack.descendants()
        if all("forkserver" in " ".join(p.cmdline()) for p in [process, *process.parents()[:2]])
    ]
    _for_each(stages, psutil.Process.suspend)
    stack.post(f"/jobs/{job_id}/pause")
    time.sleep(3)
    _for_each(stages, psutil.Process.resume)
    step = stack.wait_for_status(job_id, "paused")["progress"]["step"]
    assert step < TRAINING["max_steps"] - 5, f"The pause came too late, at step {step}."


def _for_each(processes, action):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            action(process)


def history(stack, job_id):
    """Returns what the release's API says of a job."""
    lists = ("events", "metrics", "checkpoints", "artifacts")
    return {"job": stack.get(f"/jobs/{job_id}")} | {key: stack.items(job_id, key) for key in lists}


def run_uninterrupted(stack, spec, folder):
    """Keeps the job's trained weights in `folder`, deletes the job and returns its metrics."""
    job_id = stack.succeed(stack.submit(spec), seconds=600)["id"]
    export = stack.artifact_path(job_id, "adapter" if spec.get("lora", True) else "merged")
    folder.mkdir(parents=True)
    shutil.copy(next(export.glob("*model.safetensors")), folder)
    metrics = stack.items(job_id, "metrics")
    stack.http.delete(f"/jobs/{job_id}").raise_for_status()
    return metrics


def run_jobs(stack, model):
    completions, pairs = (stack.upload(jsonl(make(24))) for make in (echo_rows, pair_rows))
    common = {"model": str(model), "evaluation": {"general_text": False}, "training": TRAINING}
    first = {"name": "finished", "data": {"train": completions}, "lora": LORA}
    finished = stack.succeed(stack.submit(common | first), seconds=600)["id"]
    jobs = {}
    for name, fields in PAUSED.items():
        is_on_pairs = fields["algorithm"] in ("dpo", "kto", "reward")
        spec = common | fields | {"name": name}
        spec["data"] = {"train": pairs if is_on_pairs else completions}
        if "finished" in name:
            spec["model"] = finished
        job_id = stack.submit(spec)
        pause_midway(stack, job_id)
        jobs[name] = history(stack, job_id)
        if "graders" not in fields["algorithm"]:
            kept = stack.folder / "uninterrupted" / name
            jobs[name]["uninterrupted"] = run_uninterrupted(stack, spec, kept)
        print(f"{name}: paused at step {jobs[name]['job']['progress']['step']}", flush=True)
    report = stack.get(f"/jobs/{finished}/report")
    return jobs | {"finished": history(stack, finished) | {"report": report}}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", type=Path, help="a checkout of the release")
    parser.add_argument("archive", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = new_folder(Path(scratch))
        model = make_model(folder / "model", tie_word_embeddings=True, **SIZES)
        (folder / "graders").mkdir()
        (folder / "graders/thirds.py").write_text(GRADER)
        environment = {
            "PYTHONPATH": str(arguments.release.resolve()),
            "PYTHONDONTWRITEBYTECODE": "1",
            "TUNERY_GRADER_ROOTS": str(folder / "graders"),
        }
        with Stack(folder, **environment) as stack:
            jobs = run_jobs(stack.start("serve"), model)
            stack.stop("serve")
        (folder / "jobs.json").write_text(json.dumps(jobs))
        # These name the machine or are large, and the service makes them again as it starts.
        for pattern in ("serve.log", "home/reserve", "home/broker.db*", "home/addresses/*"):
            for path in folder.glob(pattern):
                path.unlink()
        pack(folder, arguments.archive)


if __name__ == "__main__":
    main()
