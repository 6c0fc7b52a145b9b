"""One attempt at a job on its devices: train, export, check, publish."""

import time
from functools import partial

from core.folders import remove
from core.spec.hardware import Device
from core.spec.plan import Plan
from core.spec.protocol import JobTask, StepDone, Update
from core.store import artifacts, checkpoints, progress, recovery, states
from core.store.database import Transaction
from core.store.leases import Lease
from core.store.tables import Job, Json
from worker.supervisor import Context, Supervisor

_NOTHING_LEFT = (
    "The job ran out of memory while {stage}, and no smaller micro-batch or recomputation is left "
    'to try. Lower training.max_length, set "quantization": "nf4", or use more devices.'
)


class Training(Supervisor[Job]):
    def __init__(self, context: Context, job: Job, devices: list[Device]) -> None:
        super().__init__(context, Lease(Job, job.id, job.attempt), job.id)
        assert job.needs
        self.devices, self.memory_bytes = devices, job.needs["memory_bytes"]
        self._folder = self.storage.attempt(job.id, job.attempt)

    def work(self) -> None:
        self._task = self.write(self._make_task)
        self._folder.mkdir(parents=True)
        trained = self._run("train", "loading")
        self._run("export", "exporting", **trained)
        report = self._run("check", "checking")
        self.write(partial(self._succeed, report=report))

    def _run(self, stage: str, shown_as: str, **given: str) -> Json:
        self.write(partial(self._begin, shown_as=shown_as))
        began, self.can_checkpoint = time.monotonic(), False
        gpus = [device.id for device in self.devices if device.kind == "cuda"]
        finished = self.run_stage(stage, self._task.model_dump(mode="json") | given, gpus)
        seconds, peak = time.monotonic() - began, finished.peak_memory_bytes
        message = f"The {stage} stage took {seconds:.1f} s and {peak / 2**30:.2f} GiB at its peak."
        cost: Json = {"stage": stage, "seconds": seconds, "peak_memory_bytes": peak}
        self.write(lambda tx, job: states.add_event(tx, job, "stage", message, **cost))
        return finished.result

    def _begin(self, tx: Transaction, job: Job, shown_as: str) -> None:
        if shown_as != "loading" and job.stop_reason not in ("pause", "drain"):
            job.stop_reason = None  # it came with the last step; to finish is now the quicker way
        states.set_progress(job, stage=shown_as)

    def is_asked_to_stop(self, row: Job) -> bool:
        return row.stop_reason is not None

    def record(self, tx: Transaction, row: Job, update: Update) -> None:
        self.can_checkpoint |= isinstance(update, StepDone)
        keep_last = self._task.plan.spec.training.keep_checkpoints
        progress.record(tx, self.storage, row, update, keep_last)

    def fail(self, tx: Transaction, row: Job, error: Json) -> None:
        if error["code"] != "out_of_memory":
            states.fail(tx, row, error)
        elif not recovery.retry_in_less_memory(tx, row):
            states.fail(tx, row, error | {"message": _NOTHING_LEFT.format(**row.progress)})

    def release(self, tx: Transaction, row: Job) -> None:
        states.stopped(tx, row)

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
