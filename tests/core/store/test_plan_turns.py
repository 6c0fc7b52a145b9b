"""Plans take fair turns, within a cap and a deadline, and can be cancelled."""

import pytest

from core.errors import TuneryError
from core.settings import Policy
from core.store import people, plans
from core.store.leases import Lease
from core.store.policy import set_policy
from core.store.tables import PlanRequest
from tests.support.store_steps import SPEC, plan_result, submit, user

pytestmark = pytest.mark.xdist_group("store")


@pytest.fixture(autouse=True)
def team(tx):
    for name in ("ada", "bob"):
        people.add_user(tx, name)


def ask(tx, owner):
    tx.now += 1
    return plans.request(tx, user(tx, owner), "plan", SPEC)


def claim(tx, worker="worker"):
    tx.now += 1
    return plans.claim(tx, worker, 30)


def test_one_user_leaves_a_slot_of_each_worker_to_the_others(tx):
    asked = [ask(tx, "ada") for _ in range(6)]
    assert [claim(tx) for _ in range(4)] == [*asked[:3], None]
    assert claim(tx, "another") is asked[3]
    job = submit(tx, "bob")
    assert claim(tx) is job.plan


def test_users_alternate_whether_they_ask_for_plans_or_for_jobs(tx):
    alone = [ask(tx, "ada") for _ in range(3)]
    tx.now += 1
    of_jobs = [submit(tx, "bob").plan]
    tx.now += 1
    of_jobs.append(submit(tx, "bob").plan)
    turns = []
    while plan := claim(tx):
        turns.append(plan)
        plans.succeed(tx, plan)
    assert turns == [alone[0], of_jobs[0], alone[1], of_jobs[1], alone[2]]


def test_a_users_plan_alone_goes_before_those_of_their_own_jobs(tx):
    submit(tx, "ada")
    alone = ask(tx, "ada")
    assert claim(tx) is alone


def test_the_cap_is_each_users_own_and_cancelling_makes_room(tx):
    set_policy(tx, Policy(max_open_plans=2))
    first, _ = ask(tx, "ada"), ask(tx, "ada")
    with pytest.raises(TuneryError, match=r"TUNERY_MAX_OPEN_PLANS allows \(2\)"):
        ask(tx, "ada")
    ask(tx, "bob")
    job = submit(tx, "ada")
    assert claim(tx) is first
    plans.cancel(tx, first)
    plans.cancel(tx, first)
    assert not Lease(PlanRequest, first.id, first.attempt).is_held(tx)
    assert ask(tx, "ada").status == "pending"
    with pytest.raises(TuneryError, match="Cancel that job"):
        plans.cancel(tx, job.plan)


def test_a_plan_fails_at_its_deadline_unless_it_only_downloads(tx):
    set_policy(tx, Policy(max_plan_seconds=100, max_job_plan_seconds=1000))
    alone, slow, downloading = ask(tx, "ada"), submit(tx, "bob"), submit(tx)
    assert all(claim(tx) for _ in range(3))
    plans.record(tx, downloading.plan, plan_result(SPEC), 0, is_provisional=False)
    tx.now += 3600
    plans.shift_starts(tx, "worker", 3600)  # the clock was set
    plans.fail_overdue(tx, "worker")
    assert alone.status == "running"
    tx.now += 200
    plans.fail_overdue(tx, "worker")
    assert "100 s (TUNERY_MAX_PLAN_SECONDS)" in alone.error["message"]
    assert slow.status == "validating"
    tx.now += 1000
    plans.fail_overdue(tx, "worker")
    assert (slow.status, slow.error["code"]) == ("failed", "time_limit")
    assert downloading.plan.status == "running"
