"""What both sides train: the rows, and the job that Tunery plans from them."""

import json
import random
from itertools import islice
from pathlib import Path

import torch

from benchmarks.speed.cases import Case
from core.planning.planner import make_plan
from core.protocol.tasks import Access, JobTask, PlanTask
from tests.support.tiny import jsonl
from worker.devices.discovery import find_devices

Row = tuple[str, str]


def plan_job(case: Case, model: str, rows: list[Row], steps: int, folder: Path) -> JobTask:
    """Plans a job that takes `steps` steps, and sees each of its rows once."""
    for part in ("prepared", "attempt"):
        (folder / part).mkdir(parents=True)
    (folder / "rows").write_bytes(jsonl(_examples(case, rows)[: steps * case.batch_size]))
    spec = {
        "model": model,
        "algorithm": case.algorithm,
        "data": {"train": {"path": str(folder / "rows")}, "eval_fraction": 0},
        "lora": {"r": 16, "alpha": 32},
        "training": {"max_steps": steps, "batch_size": case.batch_size, "learning_rate": 1e-4},
        "dtype": case.dtype or ("auto" if torch.cuda.is_available() else "float32"),
        "exports": ["adapter"],
    }
    local = [Path(model)] if Path(model).is_absolute() else []
    access = Access(model_roots=local, data_roots=[folder])
    devices = find_devices(None if torch.cuda.is_available() else "cpu")[:1]
    prepared = folder / "prepared"
    plan = make_plan(
        PlanTask(spec=spec, access=access, devices=devices, free_disk_bytes=2**50, output=prepared)
    )
    folders = {"prepared": prepared, "job_folder": folder, "attempt_folder": folder / "attempt"}
    return JobTask(job_id="bench", plan=plan, access=access, **folders)


def _examples(case: Case, rows: list[Row]) -> list[dict[str, str]]:
    (question, answer), *others = rows
    if case.algorithm["name"] == "dpo":  # the rejected completion is another row's
        pairs = zip(others, rows, strict=False)
        return [{"prompt": p, "chosen": c, "rejected": r} for (p, c), (_, r) in pairs]
    start = f"Question: {question}\nAnswer: {answer}\n\nQuestion: " if case.has_example else ""
    return [{"prompt": start + prompt, "completion": completion} for prompt, completion in others]


def read_rows(path: Path, count: int) -> list[Row]:
    """Reads JSON lines whose first two fields are a prompt and its completion."""
    with path.open() as lines:
        return [tuple(json.loads(line).values())[:2] for line in islice(lines, count)]


def make_rows(count: int) -> list[Row]:
    """Makes up sums, with about the lengths of GSM8K's questions and answers."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        numbers = [draw.randrange(2, 99) for _ in range(draw.randrange(3, 8))]
        told = " ".join(f"On day {day} it sells {n} loaves." for day, n in enumerate(numbers, 1))
        steps = [
            f"After day {day} that is {sum(numbers[: day - 1])} + {n} = {sum(numbers[:day])}."
            for day, n in enumerate(numbers, 1)
        ]
        completion = "\n".join([*steps, f"#### {sum(numbers)}"])
        rows.append((f"A bakery opens. {told} How many does it sell in all?", completion))
    return rows
