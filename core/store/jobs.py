"""Creating and deleting jobs, and deleting the files that they read."""

from sqlalchemy import delete, select

from core.errors import TuneryError
from core.folders import remove
from core.spec.job import JobSpec
from core.spec.protocol import Progress
from core.store import dependencies, plans, references, states
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import File, Job, JobLabel, PlanRequest, User, new_id

PRIORITIES = {"low": -1, "normal": 0, "high": 1}


def submit(tx: Transaction, user: User, spec: JobSpec) -> Job:
    submitted = spec.as_submitted()
    job = Job(
        id=new_id("job"),
        owner_id=user.id,
        name=spec.name,
        status="validating",
        priority=PRIORITIES[spec.resources.priority],
        spec=submitted,
        progress=Progress(stage=None).model_dump(),
        created_at=tx.now,
    )
    tx.add(job)
    tx.flush()
    tx.add_all(JobLabel(job_id=job.id, key=k, value=v) for k, v in spec.metadata.items())
    plans.request(tx, user, "plan", submitted, job.id)
    states.add_event(tx, job, "status", "Submitted.", status="validating")
    return job


def delete_job(tx: Transaction, storage: Storage, job: Job) -> None:
    if job.status not in states.ENDED:
        raise TuneryError(f"The job is {job.status}. Cancel it first.", code="conflict")
    if child := dependencies.a_dependent(tx, job.id):
        raise TuneryError(
            f"{child} starts from this job or grades by it, and may need its weights. "
            + ("Delete that one first." if child.startswith("job-") else "Wait for that plan."),
            code="conflict",
        )
    tx.execute(delete(Job).where(Job.id == job.id))
    tx.after_commit(lambda: remove(storage.job(job.id)))


def delete_file(tx: Transaction, storage: Storage, file: File) -> None:
    """A planned job has its own copy of the tokens, so only planning holds a file."""
    for plan in tx.scalars(select(PlanRequest).where(dependencies.is_unsettled())):
        if file.id in references.file_ids(plan.spec).values():
            raise TuneryError(
                f"{plan.job_id or plan.id} has still to be planned from this file. Wait for it, "
                "or cancel it.",
                code="conflict",
            )
    tx.delete(file)
    tx.after_commit(lambda: remove(storage.file(file.id)))


def job_exists(tx: Transaction, job_id: str) -> bool:
    return tx.scalar(select(Job.id).where(Job.id == job_id)) is not None
