"""The process that tries one GPU. It prints the result as a line of JSON."""

import json
import sys
import tempfile
from pathlib import Path

import torch

from core.protocol.tasks import Access, Failed, Finished, JobTask, Note, PlanTask, Update
from core.spec.hardware import Device


def compute() -> None:
    ones = torch.ones(8, 8, device="cuda")
    if (ones @ ones).sum().item() != 512:
        raise RuntimeError("a matrix product gave a wrong result")


def train(gpu: Device, folder: Path) -> list[str]:
    """Plans and trains two steps of QLoRA as a worker would. Returns training's warnings."""
    # Imported here, so that a worker's start does not wait for transformers.
    from core.stages.dispatch import run_stage
    from worker.doctor.random_model import write_random_model

    updates: list[Update] = []

    def run(stage: str, task: PlanTask | JobTask) -> dict:
        outcome = run_stage(stage, task.model_dump(mode="json"), updates.append, lambda: False)
        if isinstance(outcome, Failed):
            raise RuntimeError(f"a training step failed: {outcome.message}")
        assert isinstance(outcome, Finished)
        return outcome.result

    write_random_model(folder / "model", "tiny")
    spec = {
        "model": str(folder / "model"),
        "data": {"train": {"sample": "tickets"}, "max_rows": 8, "eval_fraction": 0},
        "quantization": "nf4",
        "training": {"max_steps": 2, "batch_size": 2, "learning_rate": 1e-3},
    }
    folders = {name: folder / name for name in ("prepared", "job_folder", "attempt_folder")}
    for each in folders.values():
        each.mkdir()
    request = PlanTask(
        spec=spec,
        access=Access(model_roots=[folder]),
        devices=[gpu],
        free_disk_bytes=2**30,
        output=folders["prepared"],
    )
    plan = run("plan", request)
    run("train", JobTask.model_validate({"job_id": "trial", "plan": plan} | folders))
    return [u.message for u in updates if isinstance(u, Note) and u.level != "info"]


def main() -> None:
    result: dict[str, object] = {"cuda": torch.version.cuda}
    try:
        compute()
        if sys.argv[1:]:
            with tempfile.TemporaryDirectory() as folder:
                gpu = Device.model_validate_json(sys.argv[1])
                result["warnings"] = train(gpu, Path(folder).resolve())
    except Exception as error:  # torch asserts when it is not a CUDA build
        result["error"] = str(error).strip().partition("\n")[0].rstrip(".")
    print(json.dumps(result))


if __name__ == "__main__":
    main()
