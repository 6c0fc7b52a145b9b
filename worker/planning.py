"""Answering one plan request; for a job, also fetching the weights, so that it queues ready."""

from collections.abc import Callable
from functools import partial

from core.folders import remove, seal
from core.spec.hardware import Device
from core.spec.protocol import PlanTask
from core.store import plans, references, workers
from core.store.database import Transaction
from core.store.leases import Lease
from core.store.tables import Json, PlanRequest, User
from worker.supervisor import Context, Supervisor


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
        self._stage, self._own_devices, self._on_download = plan.stage, own_devices, on_download
        self._output = self.storage.prepared(plan.job_id, plan.attempt) if plan.job_id else None

    def work(self) -> None:
        if self._output:
            self._output.mkdir(parents=True)
        task = self.write(self._task)
        result = self.run_stage(self._stage, task.model_dump(mode="json"), gpus=[]).result
        self.write(partial(plans.record, result=result))
        if self._output:
            seal(self._output)
            self.is_downloading = True
            self._on_download()
            self.run_stage("download", result["start"], gpus=[])
        self.write(plans.succeed)

    def fail(self, tx: Transaction, row: PlanRequest, error: Json) -> None:
        plans.fail(tx, row, error)

    def release(self, tx: Transaction, row: PlanRequest) -> None:
        plans.release(row)

    def tidy(self) -> None:
        if self._output:
            remove(self._output)

    def _task(self, tx: Transaction, plan: PlanRequest) -> PlanTask:
        named = references.resolve(tx, self.storage, tx.get_one(User, plan.owner_id), plan.spec)
        devices = [d for worker in workers.live_workers(tx) for d in workers.devices_of(worker)]
        return PlanTask(
            spec=plan.spec,
            files=named.files,
            parent=named.parent,
            access=self.context.service.settings.access,
            devices=devices + self._own_devices,
            free_disk_bytes=self.storage.free_bytes(),
            output=self._output,
        )
