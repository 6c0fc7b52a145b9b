"""The training core without the service: plan, train, export and check in the test's process."""

import itertools
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from core.algorithms import ALGORITHMS
from core.data.measured import PROMPTS
from core.evaluation.comparison import evaluate
from core.folders import remove
from core.planning.planner import make_plan
from core.protocol.tasks import (
    Access,
    CheckpointSaved,
    JobTask,
    Parent,
    PendingParent,
    PlanTask,
    StepDone,
)
from core.spec.hardware import Device
from core.spec.report import Report
from core.stages.export import check_exports, write_exports
from core.training.run import observe_adapter, train
from core.workspace.job import Job
from tests.support.tiny import echo_rows, jsonl

CPU = Device(id="cpu", kind="cpu", name="CPU", memory_bytes=16 * 2**30)
QUICK = {"max_steps": 4, "batch_size": 4, "learning_rate": 4e-3}


@dataclass
class Run:
    task: JobTask
    updates: list = field(default_factory=list)
    weights: Path | None = None
    report: object = None

    @property
    def plan(self):
        return self.task.plan

    @property
    def metrics(self):
        return [update.metrics for update in self.updates if isinstance(update, StepDone)]

    @property
    def checkpoints(self):
        return [update.folder for update in self.updates if isinstance(update, CheckpointSaved)]

    @property
    def samples(self):
        return [
            s for update in self.updates if isinstance(update, StepDone) for s in update.samples
        ]

    def artifact(self, name):
        return self.task.attempt_folder / "exports" / name

    def as_parent(self, *, merged=True):
        weights = self.artifact("adapter" if self.plan.spec.lora else "merged")
        merge = self.artifact("merged") if merged else None
        return Parent(id="job-1", weights=weights, merged=merge, **self._made_by)

    def checkpoint(self, step):
        [folder] = [path for path in self.checkpoints if path.name == f"checkpoint-{step}"]
        return Parent(id=f"ckpt-{step}", weights=folder, **self._made_by)

    @property
    def _made_by(self):
        return {"plan": self.plan, "job_folder": self.task.job_folder}

    def as_pending(self):
        return PendingParent(id="job-1", plan=self.plan, prepared=self.task.prepared)

    def train(self, stop_after=None):
        job = Job(self.task)
        if job.spec.trains:
            self.weights = train(job, self.updates.append, lambda: self._reached(stop_after))
        else:
            self.weights = observe_adapter(job)
        return self

    def resumed(self):
        folder = self.task.attempt_folder.with_name(self.task.attempt_folder.name + "-next")
        folder.mkdir()
        changes = {"attempt_folder": folder, "checkpoints": self.checkpoints[::-1]}
        return Run(self.task.model_copy(update=changes))

    def export(self):
        write_exports(Job(self.task), self.weights)
        return self

    def evaluate(self):
        self.report = evaluate(Job(self.task), self.weights, self.updates.append)
        return self

    def check(self):
        evaluated = self.report or Report.empty()
        self.report = check_exports(Job(self.task), evaluated, self.updates.append)
        return self

    def _reached(self, step):
        # The stop check runs at the end of a step, before that step is reported.
        return step is not None and len(self.metrics) + 1 >= step > 1


class Rig:
    def __init__(self, folder, roots, device=CPU):
        self.folder, self.device, self.count = folder, device, 1
        self.access = Access(
            model_roots=[*roots, folder], data_roots=[folder], grader_roots=[folder]
        )
        self._numbers = itertools.count()

    def file(self, rows):
        path = self.folder / f"data-{next(self._numbers)}"
        path.write_bytes(rows if isinstance(rows, bytes) else jsonl(rows))
        return {"path": str(path)}

    def plan_task(
        self, model, rows=None, *, data=None, parent=None, reward_models=None, output=None, **spec
    ):
        if spec.get("algorithm") != "merge":
            spec["data"] = {"train": self.file(echo_rows() if rows is None else rows)} | (
                data or {}
            )
        return PlanTask(
            spec={"model": str(model), **spec},
            parent=parent,
            reward_models=reward_models or {},
            access=self.access,
            devices=[self.device.model_copy(update={"id": f"d{n}"}) for n in range(self.count)],
            free_disk_bytes=2**40,
            output=output,
        )

    def plan(self, model, rows=None, **spec):
        return make_plan(self.plan_task(model, rows, **spec))

    def prepare(self, model, rows=None, *, training=None, **spec):
        folder = self.folder / f"job-{next(self._numbers)}"
        for part in ("prepared", "attempt"):
            (folder / part).mkdir(parents=True)
        algorithm = spec.get("algorithm")
        name = algorithm.get("name") if isinstance(algorithm, dict) else algorithm
        training = ({} if name in ("merge", "evaluate") else QUICK) | (training or {})
        plan = self.plan(model, rows, output=folder / "prepared", training=training, **spec)
        task = JobTask(
            job_id=folder.name,
            plan=plan,
            prepared=folder / "prepared",
            job_folder=folder,
            attempt_folder=folder / "attempt",
            access=self.access,
        )
        return Run(JobTask.model_validate_json(task.model_dump_json()))

    def run(self, model, rows=None, **spec):
        """Trains, exports, evaluates and checks a job.

        The report has only the held-out figures, unless the spec has an `evaluation`.
        """
        run = self.prepare(model, rows, **spec).train().export()
        if run.plan.spec.trains:
            if "evaluation" not in spec:
                run.plan.spec.evaluation.general_text = False
                remove(run.task.prepared / PROMPTS)
            assert run.evaluate().report.error is None, run.report.error
        return run.check()

    def evaluate(self, model, rows=None, *, baseline=None, objective=None, data=None, **spec):
        """Runs an `evaluate` job on the rows."""
        algorithm = {
            "name": "evaluate",
            "baseline": baseline and str(baseline),
            "objective": objective,
        }
        data = {"train": None, "eval": self.file(rows)} | (data or {}) if rows else data
        return self.prepare(model, algorithm=algorithm, data=data, **spec).evaluate()


def further(*values, **options):
    """Marks one case of a parametrized test as `further`, which `make test-further` runs."""
    return pytest.param(*values, marks=pytest.mark.further, **options)


def batches_of(name, monkeypatch):
    """Returns a list that gets each micro-batch that the named algorithm takes a loss on."""
    batches, loss = [], ALGORITHMS[name].loss

    def spy(settings, batch, outputs):
        batches.append(batch | {"log_probs": outputs.tensors.get("log_probs")})
        return loss(settings, batch, outputs)

    monkeypatch.setattr(ALGORITHMS[name], "loss", staticmethod(spy))
    return batches


def tensors(folder):
    return load_file(next(folder.glob("*model.safetensors")))


def assert_same_weights(first, second, **tolerance):
    torch.testing.assert_close(
        tensors(first), tensors(second), **{"rtol": 0, "atol": 0} | tolerance
    )
