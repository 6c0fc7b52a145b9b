"""Carries out one plan request. For a job it also downloads the weights, before the job queues."""

from collections.abc import Callable
from functools import partial

from sqlalchemy import select

from core.folders import remove, seal
from core.protocol.tasks import START_EVIDENCE, Note, PlanTask, Update
from core.spec.hardware import Device
from core.store import dependencies, lost_files, peaks, plans, references, states, workers
from core.store.database import Transaction
from core.store.leases import Lease
from core.store.tables import Job, Json, PlanRequest, User
from worker.work.supervisor import Context, Supervisor


class Planning(Supervisor[PlanRequest]):
    def __init__(
        self,
        context: Context,
        plan: PlanRequest,
        own_devices: list[Device],
        on_download: Callable[[], None],
    ) -> None:
        super().__init__(context, Lease(PlanRequest, plan.id, plan.attempt), plan.job_id)
        self.is_downloading = False
        self._basis: dependencies.Basis = frozenset()
        self._stage, self._own_devices, self._on_download = plan.stage, own_devices, on_download
        self._output = self.storage.prepared(plan.job_id, plan.attempt) if plan.job_id else None

    def work(self) -> None:
        if self.write(self._waits_for_lost_files):
            return
        if self._output:
            remove(self._output)  # a restored home may be newer than its database
            self._output.mkdir(parents=True)
        task = self.write(self._task)
        result = self.run_stage(self._stage, task.model_dump(mode="json"), gpus=[]).result
        if self._stage == "plan":
            plans.check_result(result)
        size = seal(self._output).total_bytes if self._output else 0
        if self.write(partial(self._record, result=result, size=size)):
            self.is_downloading = True
            self._on_download()
            self.run_stage("download", result, gpus=[])
            self.write(partial(self._finish, result=result))

    def fail(self, tx: Transaction, row: PlanRequest, error: Json) -> None:
        if self._is_outdated(tx, row):
            plans.release(row)
        else:
            plans.fail(tx, row, error)
            self._remove_outputs(tx, before=row.attempt + 1)

    def release(self, tx: Transaction, row: PlanRequest) -> None:
        plans.release(row)

    def record(self, tx: Transaction, row: PlanRequest, update: Update) -> None:
        if isinstance(update, Note) and (job := states.job_of(tx, row)):
            states.add_event(tx, job, update.type, update.message, update.level, **update.data)

    def tidy(self) -> None:
        # Once the plan is recorded, other jobs may be planned from its folder.
        if self._output and not self.is_downloading:
            remove(self._output)

    def _record(self, tx: Transaction, plan: PlanRequest, result: Json, size: int) -> bool:
        """Stores the result, and returns whether weights must be downloaded before it is done."""
        if self._is_outdated(tx, plan):
            plans.release(plan)
            tx.after_commit(self.tidy)
            return False
        if self.job_id and not lost_files.trains_alike(plan.result or {}, result):
            # Without this file, the job's next attempt starts over.
            (self.storage.job(self.job_id) / START_EVIDENCE).unlink(missing_ok=True)
        plans.record(tx, plan, result, size, is_provisional=bool(self._basis))
        self._remove_outputs(tx, before=plan.attempt)
        if self._basis or not self._output:
            plans.succeed(tx, plan)
            return False
        return True

    def _finish(self, tx: Transaction, plan: PlanRequest, result: Json) -> None:
        """Ends the plan after the download, or has it made again if it needed to see the
        embedding."""
        if result["vocabulary"]["awaits_weights"]:
            plans.release(plan)
        else:
            plans.succeed(tx, plan)

    def _waits_for_lost_files(self, tx: Transaction, plan: PlanRequest) -> bool:
        """Releases the plan if a job that it is made from must first be planned again."""
        awaited = [job_id for job_id, _ in dependencies.unfinished(tx, plan)]
        for job in tx.scalars(select(Job).where(Job.id.in_(awaited))).all():
            if lost_files.plan_again_if_lost(tx, self.storage, job):
                plans.release(plan)
        return plan.status == "pending"

    def _is_outdated(self, tx: Transaction, plan: PlanRequest) -> bool:
        """Returns whether a job that the plan waits for has finished or been planned again.

        The folder that this attempt was reading is then gone.
        """
        return bool(self._basis) and self._basis != dependencies.unfinished(tx, plan)

    def _remove_outputs(self, tx: Transaction, before: int) -> None:
        for attempt in range(1, before) if self.job_id else ():
            tx.after_commit(partial(remove, self.storage.prepared(str(self.job_id), attempt)))

    def _task(self, tx: Transaction, plan: PlanRequest) -> PlanTask:
        owner = tx.get_one(User, plan.owner_id)
        self._basis = dependencies.unfinished(tx, plan)
        models = references.models(tx, self.storage, owner, plan.spec)
        devices = [d for worker in workers.live_workers(tx) for d in workers.devices_of(worker)]
        devices = list({(d.worker, d.id): d for d in devices + self._own_devices}.values())
        return PlanTask(
            spec=plan.spec,
            files=references.files(tx, self.storage, owner, plan.spec),
            parent=models.pop("model", None),
            reward_models={model.id: model for model in models.values()},
            access=self.context.service.settings.access,
            devices=devices,
            peaks=peaks.recent(tx, devices),
            free_disk_bytes=self.storage.free_bytes(),
            home=self.storage.home,
            output=self._output,
            plan_id=plan.id,
            kept_plans=self.storage.kept_plans(owner.id),
        )
