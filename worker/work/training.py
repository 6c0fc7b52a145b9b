"""One attempt at a job on its devices: train, export, evaluate, check, publish."""

import time
from functools import partial
from typing import Any

from core.errors import TuneryError
from core.evaluation.curves import next_steps
from core.folders import remove
from core.protocol import predictions
from core.protocol.calls import CLIENT_GONE, CONNECTED, Connected, write_json
from core.protocol.tasks import START_EVIDENCE, JobTask, MemoryRanOut, StepDone, Update
from core.spec.client_handlers import described
from core.spec.hardware import Device
from core.spec.job import JobSpec
from core.spec.plan import Plan
from core.spec.report import EvaluationError, Report
from core.spec.stored import from_stored
from core.store import (
    artifacts,
    checkpoints,
    job_handlers,
    lost_files,
    peaks,
    progress,
    recovery,
    states,
    sweeps,
)
from core.store.database import Transaction
from core.store.leases import Lease
from core.store.policy import current_policy
from core.store.tables import Job, Json
from worker.work.supervisor import Context, Lost, Supervisor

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
        self._holds_exports, self._began = False, time.monotonic()
        self._estimate = job.needs.get("uncorrected_memory_bytes")
        self._peak, self._has_stepped = 0, False
        self._connected: Connected | None = None

    def work(self) -> None:
        if self.write(lambda tx, job: lost_files.plan_again_if_lost(tx, self.storage, job)):
            return
        if self.write(sweeps.pause_if_round_is_over):  # someone resumed it between two rounds
            return
        self._task = self.write(self._make_task)
        remove(self._folder)  # a restored home may be newer than its database
        self._folder.mkdir(parents=True)
        spec = self._task.plan.spec
        if spec.prediction:
            report = self._run("predict", "loading")
        elif spec.evaluates:
            report = self._run("evaluate", "evaluating")
        else:
            trained = self._run("train", "loading")
            self.write(self._check_report_can_be_graded)
            self._run("export", "exporting", **trained)
            evaluated = self._evaluate(trained) if spec.trains else Report.empty().model_dump()
            if (error := evaluated.get("error")) and error["code"] == CLIENT_GONE:
                raise TuneryError(error["message"], code=CLIENT_GONE)
            report = self._run("check", "checking", evaluated=self._with_next_steps(evaluated))
        self.write(partial(self._succeed, report=report))

    def _check_report_can_be_graded(self, tx: Transaction, job: Job) -> None:
        """Raises if the report needs the owner's process and that has gone, before any work that
        would have to be done again."""
        live = job_handlers.serving(tx) if job.client_handlers else {}
        for name in job.client_handlers or {}:
            if (job.id, name) not in live:
                raise TuneryError(f"No process serves the {described(name)}.", code=CLIENT_GONE)

    def _evaluate(self, trained: Json) -> Json:
        """Evaluates the job and returns its report. If that fails, the report holds the error, and
        the job still publishes what it has trained."""
        tries = self.write(lambda tx, _: current_policy(tx).max_failures)
        self._holds_exports = True
        try:
            for _ in range(tries):
                try:
                    return self._run("evaluate", "evaluating", **trained)
                except Lost as lost:
                    if lost.fault == recovery.WORKER_LOST:
                        raise
                    self._log(f"{lost.fault.what}\n".encode())
                    message = f"{lost.fault.what} {lost.fault.fix}."
                    failure = EvaluationError(message=message, code=lost.fault.code)
        except TuneryError as error:
            failure = EvaluationError(message=error.message, code=error.code, param=error.param)
        finally:
            self._holds_exports = False
        return Report.empty(failure).model_dump()

    def _with_next_steps(self, evaluated: Json) -> Json:
        """Adds what the curves say to try next. Only SQL has the steps of every attempt."""
        report = Report.model_validate(evaluated)
        submitted = self.write(lambda _, job: from_stored(JobSpec, job.spec))
        metrics = self.write(progress.metrics_of)
        multiplier = submitted.training.learning_rate_multiplier
        report.next_steps = next_steps(self._task.plan, report, metrics, multiplier)
        return report.model_dump(mode="json")

    def _run(self, stage: str, shown_as: str, **given: Any) -> Json:
        self.write(partial(self._begin, shown_as=shown_as))
        began, self.can_checkpoint = time.monotonic(), False
        gpus = [device.id for device in self.devices if device.kind == "cuda"]
        finished = self.run_stage(stage, self._task.model_dump(mode="json") | given, gpus)
        seconds, peak = time.monotonic() - began, finished.peak_memory_bytes
        self._peak = max(self._peak, peak)
        message = f"The {stage} stage took {seconds:.1f} s and {peak / 2**30:.2f} GiB at its peak."
        cost: Json = {"stage": stage, "seconds": seconds, "peak_memory_bytes": peak}
        self.write(lambda tx, job: states.add_event(tx, job, "stage", message, **cost))
        return finished.result

    def _begin(self, tx: Transaction, job: Job, shown_as: str) -> None:
        if shown_as != "loading" and job.stop_reason not in ("pause", "drain"):
            job.stop_reason = None  # training is over, so finishing is quicker than stopping
        states.set_progress(job, stage=shown_as)
        self.observe(tx, job)

    def observe(self, tx: Transaction, row: Job) -> None:
        """Tells the job's processes which of its owner's processes they can call."""
        if not row.client_handlers:
            return
        live = job_handlers.serving(tx)
        folders = {
            name: [*map(self.storage.connection, live.get((row.id, name), []))]
            for name in row.client_handlers
        }
        connected, path = Connected(folders=folders), self._folder / CONNECTED
        if connected != self._connected or not path.exists():
            write_json(path, connected.model_dump())
            self._connected = connected

    def is_asked_to_stop(self, row: Job) -> bool:
        return row.stop_reason is not None or self._has_evaluated_too_long(row)

    def _has_evaluated_too_long(self, job: Job) -> bool:
        """Returns whether an evaluate job is past its time limit.

        The queue enforces the limit only on jobs that have steps left.
        """
        seconds = job.seconds_used + time.monotonic() - self._began
        limit = job.time_limit_seconds
        return limit is not None and seconds >= limit and self._task.plan.spec.evaluates

    def record(self, tx: Transaction, row: Job, update: Update) -> None:
        self.can_checkpoint |= isinstance(update, StepDone)
        self._has_stepped |= isinstance(update, StepDone)
        # If the peak is below the estimate, another program took the memory.
        if isinstance(update, MemoryRanOut) and update.peak_memory_bytes > self.memory_bytes:
            self._record_peak(tx, update.peak_memory_bytes)
        keep_last = self._task.plan.spec.training.keep_checkpoints
        progress.record(tx, self.storage, row, update, keep_last)

    def _record_peak(self, tx: Transaction, peak: int) -> None:
        if self._estimate:  # a plan of an older release was estimated in another way
            for name in {device.name for device in self.devices}:
                peaks.record(tx, name, self._estimate, peak)

    def fail(self, tx: Transaction, row: Job, error: Json) -> None:
        if error["code"] == CLIENT_GONE:
            job_handlers.set_entries(row, row.client_handlers or {}, is_needed=True)
            states.requeue(tx, row, CLIENT_GONE, error["message"], "warn")
        elif error["code"] != "out_of_memory":
            states.fail(tx, row, error)
        elif not recovery.retry_in_less_memory(tx, row):
            states.fail(tx, row, error | {"message": _NOTHING_LEFT.format(**row.progress)})

    def release(self, tx: Transaction, row: Job) -> None:
        if row.stop_reason is None and self._has_evaluated_too_long(row):
            row.stop_reason = "time_limit"
        if not sweeps.pause_if_round_is_over(tx, row):
            states.stopped(tx, row)

    def tidy(self) -> None:
        for path in [] if self._holds_exports else self._folder.glob("*"):
            if not path.name.startswith("checkpoint-"):
                remove(path)

    def _make_task(self, tx: Transaction, job: Job) -> JobTask:
        # Checkpoints cannot be resumed without what was measured before the first step.
        can_resume = (self.storage.job(job.id) / START_EVIDENCE).is_file()
        if not can_resume:
            lost_files.start_over(tx, self.storage, job, "Its checkpoints cannot be resumed.")
        kept = [self.storage.home / c.path for c in checkpoints.newest_first(tx, job.id)]
        # Remove what lost attempts left. A checkpoint that is not in SQL was never shown to users.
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
            checkpoints=kept if can_resume else [],
            access=settings.access,
            checkpoint_seconds=settings.checkpoint_seconds,
            trial=sweeps.orders_for(tx, job),
        )

    def _succeed(self, tx: Transaction, job: Job, report: Json) -> None:
        task = self._task
        names = [check["artifact"] for check in report["checks"]]
        names += [predictions.ARTIFACT] if task.plan.prediction else []
        artifacts.publish_exports(tx, self.storage, job, task.exports, names)
        last = job.progress["total_steps"]
        checkpoints.prune(tx, self.storage, job, task.plan.spec.training.keep_checkpoints, last)
        states.succeed(tx, job, report)
        if self._has_stepped:
            self._record_peak(tx, self._peak)
        tx.after_commit(self.tidy)
        for path in (task.prepared, task.start_evidence, task.completions):
            tx.after_commit(partial(remove, path))
