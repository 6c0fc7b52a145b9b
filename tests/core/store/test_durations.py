"""A plan's own estimate of its time holds until an earlier job corrects it."""

import pytest

from core.store import plans, queue
from tests.support.store_steps import finish, plan_result, run, step, submit

pytestmark = pytest.mark.xdist_group("store")


def planned(tx, step_seconds, overhead):
    job = submit(tx)
    request = plans.claim(tx, "worker", 30)
    result = plan_result(request.spec) | {
        "estimated_step_seconds": step_seconds,
        "estimated_seconds": 10 * step_seconds + overhead,
        "estimate_basis": "hardware",
    }
    plans.record(tx, request, result, 0, is_provisional=False)
    plans.succeed(tx, request)
    return job


def estimates(tx, job):
    shown = job.plan.result
    in_queue = queue.read_queue(tx).demands[job.id].seconds
    return shown["estimate_basis"], shown["estimated_seconds"], in_queue


def test_an_earlier_job_corrects_the_steps_and_the_rest_separately(tx):
    first = planned(tx, step_seconds=1, overhead=20)
    assert estimates(tx, first) == ("hardware", 30, 30)
    run(tx)
    for number in range(1, 11):
        step(tx, first, number, seconds=2)
    tx.now += 10 * 2 + 10
    finish(tx, first)
    second = planned(tx, step_seconds=4, overhead=60)
    assert estimates(tx, second) == ("earlier_jobs", 10 * 8 + 30, 10 * 8 + 30)
