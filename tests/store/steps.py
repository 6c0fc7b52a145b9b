"""Taking jobs through the store as the API and a worker do."""

from sqlalchemy import select

from core.spec.hardware import Device
from core.spec.job import JobSpec
from core.store import dependencies, jobs, plans, states, workers
from core.store.tables import User

CPU = Device(id="cpu", kind="cpu", name="CPU", memory_bytes=100)
SPEC = {"model": "a/b", "data": {"train": {"sample": "tickets"}}}
ERROR = {"message": "It broke.", "code": "internal_error", "param": None}


def user(tx, name="admin"):
    return tx.scalars(select(User).where(User.name == name)).one()


def submit(tx, owner="admin", **fields):
    return jobs.submit(tx, user(tx, owner), JobSpec.model_validate(SPEC | fields))


def plan_all(tx):
    """Makes every plan that can be made, and returns their jobs' ids in turn."""
    planned = []
    while plan := plans.claim(tx, 30):
        result = {"device": {"kind": "cpu", "memory_bytes": 1}, "steps": 1, "warnings": []}
        plans.record(tx, plan, result, is_provisional=bool(dependencies.unfinished(tx, plan)))
        plans.succeed(tx, plan)
        planned.append(plan.job_id)
    return planned


def run(tx, lease_seconds=30):
    claimed = workers.claim(tx, "worker", [CPU], lease_seconds)
    return claimed and claimed[0]


def finish(tx, job):
    assert job.status == "running" or run(tx) is job
    states.succeed(tx, job, {"checks": []})
