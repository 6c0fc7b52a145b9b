"""What both sides train: the rows, and the job that Tunery plans from them."""

import json
import random
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import torch

from core.planning.planner import make_plan
from core.protocol.tasks import Access, JobTask, PlanTask
from tests.support.tiny import jsonl
from worker.devices.discovery import find_devices

ALGORITHMS = {
    "sft": ("sft", 8),
    "dpo": ("dpo", 4),
    "grpo": (
        {
            "name": "grpo",
            "graders": ["similarity"],
            "group_size": 8,
            "max_new_tokens": 32,
            "beta": 0.04,
        },
        1,
    ),
}
Row = tuple[str, str]


@dataclass(frozen=True)
class Workload:
    model: str
    algorithm: str
    rows: list[Row]
    steps: int
    scale: int  # times the usual rows a step

    def plan(self, folder: Path) -> JobTask:
        algorithm, rows = ALGORITHMS[self.algorithm]
        for part in ("prepared", "attempt"):
            (folder / part).mkdir(parents=True)
        (folder / "rows").write_bytes(jsonl(self._examples()[: self.steps * rows * self.scale]))
        training = {"max_steps": self.steps, "batch_size": rows * self.scale, "learning_rate": 1e-4}
        data = {"train": {"path": str(folder / "rows")}, "eval_fraction": 0}
        spec = {"model": self.model, "algorithm": algorithm, "data": data, "training": training}
        local = [Path(self.model)] if Path(self.model).is_absolute() else []
        access = Access(model_roots=local, data_roots=[folder])
        devices = find_devices(None if torch.cuda.is_available() else "cpu")[:1]
        plan = make_plan(
            PlanTask(
                spec=spec | {"exports": ["adapter"]},
                access=access,
                devices=devices,
                free_disk_bytes=2**50,
                output=folder / "prepared",
            )
        )
        parts = {"prepared": folder / "prepared", "attempt_folder": folder / "attempt"}
        return JobTask(job_id="bench", plan=plan, job_folder=folder, access=access, **parts)

    def _examples(self) -> list[dict[str, str]]:
        (question, answer), *rows = self.rows
        if self.algorithm == "dpo":  # the worse reply is another row's
            pairs = zip(rows, self.rows, strict=False)
            return [{"prompt": p, "chosen": c, "rejected": r} for (p, c), (_, r) in pairs]
        shot = f"Question: {question}\nAnswer: {answer}\n\nQuestion: " * (self.algorithm == "grpo")
        return [{"prompt": shot + prompt, "completion": reply} for prompt, reply in rows]


def read_rows(path: Path, count: int) -> list[Row]:
    """JSON lines whose first two fields are a prompt and its reply."""
    with path.open() as lines:
        return [tuple(json.loads(line).values())[:2] for line in islice(lines, count)]


def make_rows(count: int) -> list[Row]:
    """Sums, with about the lengths of GSM8K's questions and answers."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        numbers = [draw.randrange(2, 99) for _ in range(draw.randrange(3, 8))]
        told = " ".join(f"On day {day} it sells {n} loaves." for day, n in enumerate(numbers, 1))
        steps = [
            f"After day {day} that is {sum(numbers[: day - 1])} + {n} = {sum(numbers[:day])}."
            for day, n in enumerate(numbers, 1)
        ]
        reply = "\n".join([*steps, f"#### {sum(numbers)}"])
        rows.append((f"A bakery opens. {told} How many does it sell in all?", reply))
    return rows
