from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from core.errors import TuneryError
from core.settings import Policy
from core.store import checkpoints, jobs, people, plans, presence, queue, recovery, states, usage
from core.store.policy import set_policy
from core.store.storage import Storage
from core.store.tables import Event, Job
from tests.support.store_steps import (
    CPU,
    ERROR,
    add_worker,
    finish,
    plan_all,
    run,
    save,
    step,
    submit,
    user,
)

pytestmark = pytest.mark.xdist_group("store")


def queued(tx, owner="admin", **fields):
    job = submit(tx, owner, **fields)
    plan_all(tx)
    return job


def test_pause_and_resume_work_in_every_state(tx):
    parent = submit(tx)
    child = submit(tx, model=parent.id)
    for job in (parent, child):
        states.pause(tx, job)
    states.resume(tx, child)
    assert child.status == "validating"
    plan_all(tx)
    assert (parent.status, child.status, run(tx)) == ("paused", "waiting", None)
    for control, status in ((states.pause, "paused"), (states.resume, "waiting")) * 2:
        control(tx, child)
        assert child.status == status
    states.pause(tx, child)

    states.resume(tx, parent)
    assert run(tx) is parent
    states.pause(tx, parent)
    assert (parent.status, parent.stop_reason) == ("running", "pause")
    recovery.take_back(tx, parent)
    assert (parent.status, parent.stop_reason) == ("paused", None)
    states.resume(tx, parent)
    finish(tx, parent)
    assert plan_all(tx) == [child.id] and (child.status, run(tx)) == ("paused", None)
    states.resume(tx, child)
    assert child.status == "queued"
    states.pause(tx, child)
    states.cancel(tx, child)
    with pytest.raises(TuneryError, match="Retry it"):
        states.resume(tx, child)


def test_a_retry_keeps_a_final_plan_and_makes_any_other_again(tx):
    parent = queued(tx)
    child = queued(tx, model=parent.id)
    states.fail(tx, run(tx), ERROR)
    with pytest.raises(TuneryError, match=f"The status of {parent.id} is failed"):
        jobs.retry(tx, child)
    for job in (parent, child):
        jobs.retry(tx, job)
    assert [(job.status, job.error) for job in (parent, child)] == [
        ("queued", None),
        ("validating", None),
    ]
    assert plan_all(tx) == [child.id] and child.status == "waiting"
    with pytest.raises(TuneryError, match="Only a failed or cancelled"):
        jobs.retry(tx, parent)


def test_yielding_never_uses_up_retries_and_time_is_charged_to_the_owner(tx):
    people.add_user(tx, "ada")
    add_worker(tx, devices=[CPU, CPU.model_copy(update={"id": "cpu-1"})])
    job = queued(tx, "ada", resources={"devices": 2})
    for _ in range(5):
        assert run(tx) is job
        tx.now += 10
        urgent = queued(tx, resources={"priority": "high"})
        assert run(tx) is None and job.stop_reason == "priority"
        states.stopped(tx, job)
        finish(tx, urgent)
    run(tx, lease_seconds=30)
    tx.now += 9999  # the box was off
    recovery.take_back(tx, job)
    assert (job.status, job.failures) == ("queued", 1)
    assert job.owner.device_seconds == pytest.approx(2 * (5 * 10 + 30))


def test_the_time_limit_counts_all_attempts_and_can_be_raised(tx):
    job = queued(tx, resources={"time_limit_seconds": 25})
    for reason in (None, "time_limit"):
        run(tx)
        tx.now += 15
        queue.give_orders(tx)
        assert job.stop_reason == reason
        states.stopped(tx, job)
    assert (job.status, job.error["code"]) == ("failed", "time_limit")
    with pytest.raises(TuneryError, match="Raise time_limit_seconds"):
        jobs.retry(tx, job)
    jobs.change(tx, job, {"time_limit_seconds": None})
    jobs.retry(tx, job)
    assert run(tx) is job


def test_a_users_device_limit_holds_however_many_workers_ask(database):
    with database.write() as tx:
        people.add_user(tx, "ada", max_running_devices=2)
        for _ in range(6):
            queued(tx, "ada")

    def claim(number):
        with database.write() as tx:
            return run(tx, worker=f"worker-{number}")

    with ThreadPoolExecutor(6) as pool:
        assert sum(job is not None for job in pool.map(claim, range(6))) == 2


def test_one_users_plans_do_not_hold_up_anothers(tx):
    people.add_user(tx, "ada")
    submitted = []
    for owner in ("admin", "admin", "admin", "ada"):
        tx.now += 1
        submitted.append(submit(tx, owner).id)
    assert [plans.claim(tx, "worker", 30).job_id for _ in range(2)] == [submitted[0], submitted[3]]


def test_what_unfinished_jobs_will_write_counts_toward_the_storage_limit(tx):
    set_policy(tx, Policy(max_stored_bytes=1500))
    first, second = queued(tx), submit(tx)
    with pytest.raises(TuneryError, match="unfinished jobs will add 1,000") as refusal:
        plan_all(tx)
    assert refusal.value.code == "limit_reached"
    states.cancel(tx, first)
    plans.release(second.plan)
    assert plan_all(tx) == [second.id]


def test_old_checkpoints_expire_unless_tagged_needed_or_still_in_use(database, tmp_path):
    storage = Storage(tmp_path)
    with database.write() as tx:
        set_policy(tx, Policy(checkpoint_expiry_days=1))
        old, _ = queued(tx), run(tx)
        _, needed, tagged = [save(tx, storage, old, n, keep=3) for n in (1, 2, 3)][-1]
        tagged.tag = "keep"
        states.cancel(tx, old)
        unfinished, _ = queued(tx, model=needed.id), run(tx)
        save(tx, storage, unfinished, 4)
        with pytest.raises(TuneryError, match=unfinished.id):
            checkpoints.delete(tx, storage, old, needed)
        for days, stored in ((0.9, 400), (0.2, 300)):
            tx.now += days * 86_400
            checkpoints.expire(tx, storage)
            assert usage.stored_bytes(tx, user(tx)) == stored
    assert sorted(path.name[-1] for path in tmp_path.glob("jobs/*/*/checkpoint-*")) == list("124")


def test_out_of_memory_halves_to_one_row_then_recomputes_then_gives_up(tx):
    job, tried = queued(tx), []
    while recovery.retry_in_less_memory(tx, run(tx)):
        tried.append(list(job.plan.result["spec"]["training"].values()))
    assert tried == [[8, 64, 80, False], [8, 64, 50, False], [8, 64, 50, True]]
    assert job.failures == 0


def test_out_of_memory_in_rl_also_samples_fewer_answers_at_once(tx):
    job, tried = queued(tx), []
    job.plan.result = job.plan.result | {"sampled_at_once": 16}
    while recovery.retry_in_less_memory(tx, run(tx)):
        tried.append(job.plan.result["sampled_at_once"])
    assert tried == [8, 4, 2, 1]


def test_a_job_that_ran_out_of_memory_on_a_shared_card_gets_one_to_itself(tx):
    add_worker(tx, devices=[CPU.model_copy(update={"kind": "cuda"})])
    first, second = queued(tx), queued(tx)
    first.needs = second.needs = first.needs | {"kind": "cuda"}
    assert len(queue.claim(tx, "worker", 30)) == 2
    assert recovery.retry_in_less_memory(tx, second) and run(tx) is None
    said = tx.scalars(select(Event.message).where(Event.type == "out_of_memory")).one()
    assert "micro_batch_tokens 80 and a device to itself" in said


def test_a_device_is_not_given_away_while_a_process_is_still_leaving_it(tx):
    add_worker(tx)
    job = queued(tx)
    assert queue.claim(tx, "worker", 30, unvacated={"cpu"}) == [] and run(tx) is job


def test_a_dead_worker_on_this_box_loses_its_work_at_once_and_no_other_does(tx, tmp_path):
    storage, names = Storage(tmp_path), ["dead", "alive", "elsewhere"]
    running = [queued(tx) and run(tx, worker=name) for name in names]
    planning = submit(tx).plan
    plans.claim(tx, "dead", 30)
    with presence.announce(storage.worker_lock("alive")):
        presence.announce(storage.worker_lock("dead")).close()
        storage.worker_lock("elsewhere").write_text("another-box\n")
        assert recovery.reap(tx, storage) == [running[0].id, planning.id]
    assert list(tx.scalars(select(Job.status).order_by(Job.number))) == [
        "queued",
        "running",
        "running",
        "validating",
    ]


def test_a_jobs_time_is_estimated_from_the_pace_of_one_like_it(tx):
    first, second = queued(tx), queued(tx)
    second.pace = second.pace | {"step_work": 3 * first.pace["step_work"]}
    run(tx)
    for number in range(1, 11):
        step(tx, first, number, seconds=2)
    tx.now += 10 * 2 + 7
    finish(tx, first)
    assert queue.read_queue(tx).demands[second.id].seconds == pytest.approx(10 * 6 + 7)
