"""One attempt at a job on a device: train, export, check, publish."""

import time
from functools import partial

from core.folders import remove
from core.spec.hardware import Device
from core.spec.plan import Plan
from core.spec.protocol import JobTask, StepDone, Update
from core.store import artifacts, checkpoints, progress, states
from core.store.database import Transaction
from core.store.leases import Lease
from core.store.tables import Job, Json
from worker.supervisor import Context, Supervisor


class Training(Supervisor[Job]):
    def __init__(self, context: Context, job: Job, device: Device) -> None:
        super().__init__(context, Lease(Job, job.id, job.attempt), job.id)
        self.device = device
        self._folder = self.storage.attempt(job.id, job.attempt)

    def work(self) -> None:
        self._task = self.write(self._make_task)
        self._folder.mkdir(parents=True)
        trained = self._run("train", "loading")
        self._run("export", "exporting", **trained)
        report = self._run("check", "checking")
        self.write(partial(self._succeed, report=report))

    def _run(self, stage: str, shown_as: str, **given: str) -> Json:
        self.write(lambda _, job: states.set_progress(job, stage=shown_as))
        began, self.can_checkpoint = time.monotonic(), False
        gpus = [self.device.id] if self.device.kind == "cuda" else []
        finished = self.run_stage(stage, self._task.model_dump(mode="json") | given, gpus)
        seconds, peak = time.monotonic() - began, finished.peak_memory_bytes
        message = f"The {stage} stage took {seconds:.1f} s and {peak / 2**30:.2f} GiB at its peak."
        cost: Json = {"stage": stage, "seconds": seconds, "peak_memory_bytes": peak}
        self.write(lambda tx, job: states.add_event(tx, job, "stage", message, **cost))
        return finished.result

    def record(self, tx: Transaction, row: Job, update: Update) -> None:
        self.can_checkpoint |= isinstance(update, StepDone)
        keep_last = self._task.plan.spec.training.keep_checkpoints
        progress.record(tx, self.storage, row, update, keep_last)

    def fail(self, tx: Transaction, row: Job, error: Json) -> None:
        states.fail(tx, row, error)

    def release(self, tx: Transaction, row: Job) -> None:
        states.requeue(tx, row, "interrupted", "It was asked to stop, as when its worker stops.")

    def tidy(self) -> None:
        for path in self._folder.glob("*"):
            if not path.name.startswith("checkpoint-"):
                remove(path)

    def _make_task(self, tx: Transaction, job: Job) -> JobTask:
        kept = [self.storage.home / c.path for c in checkpoints.newest_first(tx, job.id)]
        # What lost attempts left behind; a checkpoint that SQL does not know was never promised.
        for path in self.storage.job(job.id).glob("attempt-*/*"):
            if path not in kept:
                tx.after_commit(partial(remove, path))
        assert job.plan.prepared_attempt
        settings = self.context.service.settings
        return JobTask(
            job_id=job.id,
            plan=Plan.model_validate(job.plan.result),
            prepared=self.storage.prepared(job.id, job.plan.prepared_attempt),
            job_folder=self.storage.job(job.id),
            attempt_folder=self._folder,
            checkpoints=kept,
            access=settings.access,
            checkpoint_seconds=settings.checkpoint_seconds,
        )

    def _succeed(self, tx: Transaction, job: Job, report: Json) -> None:
        task = self._task
        names = [check["artifact"] for check in report["checks"]]
        artifacts.publish_exports(tx, self.storage, job, task.exports, names)
        states.succeed(tx, job, report)
        tx.after_commit(self.tidy)
        for path in (task.prepared, task.start_evidence):
            tx.after_commit(partial(remove, path))
