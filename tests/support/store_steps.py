"""Taking jobs through the store as the API and a worker do."""

from sqlalchemy import select

from core.folders import seal
from core.protocol.tasks import CheckpointSaved, StepDone
from core.spec.hardware import Device
from core.spec.job import JobSpec
from core.store import checkpoints, dependencies, jobs, plans, progress, queue, states
from core.store.tables import User, Worker

CPU = Device(id="cpu", kind="cpu", name="CPU", memory_bytes=100)
SPEC = {"model": "a/b", "data": {"train": {"sample": "tickets"}}}
ERROR = {"message": "It broke.", "code": "internal_error", "param": None}


def user(tx, name="admin"):
    return tx.scalars(select(User).where(User.name == name)).one()


def submit(tx, owner="admin", **fields):
    return jobs.submit(tx, user(tx, owner), JobSpec.model_validate(SPEC | fields))


def plan_result(spec):
    """Returns a plan with only the fields that the store reads."""
    count = spec.get("resources", {}).get("devices", 1)
    training = {"batch_size": 8, "max_length": 64, "micro_batch_tokens": 160}
    return {
        "spec": {
            "algorithm": {"name": "sft"},
            "training": training | {"activation_checkpointing": False},
        },
        "device": {"kind": "cpu", "memory_bytes": 10, "count": count},
        "lengths": {"max": 50},
        "tokens": {"total": 1000},
        "rows": {"train": 100},
        "parameters": 10**6,
        "steps": 10,
        "disk_bytes": 1000,
        "warnings": [],
    }


def plan_all(tx):
    """Makes every plan that can be made, and returns their jobs' ids in turn."""
    planned = []
    while plan := plans.claim(tx, "worker", 30):
        is_provisional = bool(dependencies.unfinished(tx, plan))
        plans.record(tx, plan, plan_result(plan.spec), 0, is_provisional=is_provisional)
        plans.succeed(tx, plan)
        planned.append(plan.job_id)
    return planned


def add_worker(tx, name="worker", devices=(CPU,)):
    details = {"hostname": "box", "started_at": 0, "alive_until": tx.now + 10**6}
    return tx.merge(Worker(id=name, devices=[d.model_dump() for d in devices], **details))


def run(tx, lease_seconds=30, worker="worker"):
    """Lets a worker claim jobs, and returns the first, or None. Adds the worker if it is new."""
    if tx.get(Worker, worker) is None:
        add_worker(tx, worker)
    claimed = queue.claim(tx, worker, lease_seconds)
    return claimed[0][0] if claimed else None


def step(tx, job, number, seconds=1):
    metrics = {"loss": 1.0, "tokens_per_second": 1}
    done = StepDone(step=number, metrics=metrics, seconds_left=(10 - number) * seconds)
    progress.record(tx, None, job, done, 1)


def save(tx, storage, job, number, keep=2, **fields):
    folder = storage.attempt(job.id, job.attempt) / f"checkpoint-{number}"
    folder.mkdir(parents=True)
    (folder / "weights").write_bytes(bytes(100))
    saved = CheckpointSaved(step=number, folder=folder, manifest=seal(folder), **fields)
    checkpoints.register(tx, storage, job, saved, keep)
    return checkpoints.newest_first(tx, job.id)


def finish(tx, job):
    assert job.status == "running" or run(tx) is job
    states.succeed(tx, job, {"checks": []})
