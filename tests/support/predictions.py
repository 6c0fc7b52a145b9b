"""Runs `predict` jobs in the test's process."""

import json
from contextlib import suppress

from core.folders import seal
from core.planning.planner import make_plan
from core.protocol.predictions import read_summary
from core.protocol.tasks import JobTask, RowsAnswered
from core.stages.predict import predict
from core.workspace.job import Job
from tests.support.rig import Run


class Killed(Exception):
    pass


def plan_task(rig, model, rows, *, data=None, **spec):
    spec = {"algorithm": "predict", "evaluation": {"max_new_tokens": 6}} | spec
    return rig.plan_task(model, data={"train": None, "eval": rig.file(rows)} | (data or {}), **spec)


def prepare(rig, model, rows, **spec):
    folder = rig.folder / f"predict-{len(list(rig.folder.glob('predict-*')))}"
    (folder / "prepared").mkdir(parents=True)
    plan = make_plan(plan_task(rig, model, rows, output=folder / "prepared", **spec))
    seal(folder / "prepared")
    folders = {"prepared": folder / "prepared", "attempt_folder": folder / "attempt"}
    task = JobTask(job_id=folder.name, plan=plan, job_folder=folder, access=rig.access, **folders)
    return Run(JobTask.model_validate_json(task.model_dump_json()))


def answer(run, killed_after=None):
    """Runs one attempt. It ends abruptly once it has saved `killed_after` rows."""

    def report(update):
        run.updates.append(update)
        if killed_after and isinstance(update, RowsAnswered) and update.rows >= killed_after:
            raise Killed

    with suppress(Killed):
        run.report = predict(Job(run.task), report)
    return run


def predicted(run):
    content = (run.artifact("predictions") / "predictions.jsonl").read_bytes()
    return [json.loads(line) for line in content.splitlines()]


def summary(run):
    return read_summary(run.artifact("predictions"))
