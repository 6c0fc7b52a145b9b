"""What the store keeps for webhooks and trackers."""

import pytest
from alembic import command
from sqlalchemy import MetaData, select

from api.views.jobs import job_views, tracker_view
from core.errors import TuneryError
from core.protocol.tasks import HeldOutMeasured, TrainingStarted
from core.protocol.trackers import Position
from core.settings import Settings
from core.store import feeds, jobs, people, progress, recovery, states, webhooks
from core.store.encryption import Cipher
from core.store.leases import LeaseLost
from core.store.migrate import alembic_config, migrate
from core.store.storage import Storage
from core.store.tables import Delivery, Event, Feed, Job, Webhook
from tests.support.first_release import dump, first_release_rows
from tests.support.store_steps import ERROR, finish, plan_all, run, step, submit, user

pytestmark = pytest.mark.xdist_group("store")
ALL = ["job.succeeded", "job.failed", "job.cancelled"]
HOUR = 3600


def hook(tx, owner="admin", events=ALL):
    cipher = Cipher(Settings(home="/nonexistent", encryption_key="k" * 32))
    return webhooks.add(tx, cipher, user(tx, owner), "https://a.invalid", events, "tunery")


def told(tx, webhook):
    rows = tx.scalars(select(Delivery).filter_by(webhook_id=webhook.id).order_by(Delivery.number))
    data = [(row.payload["type"], row.payload["data"]) for row in rows]
    return [(kind, job["id"], (job["error"] or {}).get("code")) for kind, job in data]


def running(tx, **fields):
    job = submit(tx, **fields)
    plan_all(tx)
    assert run(tx) is job
    return job


def test_every_way_to_end_leaves_one_delivery_for_those_who_asked(tx, tmp_path):
    people.add_user(tx, "ada")
    everything, successes, others = hook(tx), hook(tx, events=ALL[:1]), hook(tx, "ada")
    job = running(tx)
    child = submit(tx, model=job.id)
    states.cancel(tx, job)
    states.cancel(tx, job)
    jobs.retry(tx, job)
    for _ in range(3):
        assert run(tx, lease_seconds=-1) is job
        recovery.reap(tx, Storage(tmp_path))
    jobs.retry(tx, job)
    states.ask_to_stop(tx, run(tx), "time_limit")
    states.stopped(tx, job)
    jobs.retry(tx, job)
    run(tx)
    states.succeed(tx, job, {"checks": [], "verdict": "better"})
    assert told(tx, everything) == [
        ("job.cancelled", job.id, None),
        ("job.failed", child.id, "dependency_failed"),
        ("job.failed", job.id, "worker_lost"),
        ("job.failed", job.id, "time_limit"),
        ("job.succeeded", job.id, None),
    ]
    assert (told(tx, successes), told(tx, others)) == ([("job.succeeded", job.id, None)], [])
    assert webhooks.claim(tx, successes.id, 30).payload["data"]["verdict"] == "better"


def test_a_delivery_is_tried_for_about_a_day_and_by_one_sender_at_a_time(tx):
    webhook, began = hook(tx), tx.now
    states.cancel(tx, submit(tx))
    delivery = webhooks.claim(tx, webhook.id, 30)
    assert webhooks.claim(tx, webhook.id, 30) is None and webhooks.endpoints_due(tx) == []
    killed = Delivery(id=delivery.id, attempts=delivery.attempts)
    tx.now += 30
    assert webhooks.endpoints_due(tx) == [webhook.id]
    while webhooks.claim(tx, webhook.id, 30):
        webhooks.record(tx, killed, 200, None)
        webhooks.record(tx, delivery, 500, "No.")
        tx.now = delivery.due_at or tx.now
    assert (delivery.status, delivery.attempts) == ("failed", 12)
    assert 23 * HOUR < tx.now - began < 25 * HOUR
    webhooks.send_again(tx, webhook, delivery.id)
    webhooks.record(tx, webhooks.claim(tx, webhook.id, 30), 500, "No.")
    assert delivery.due_at == tx.now + 5

    tx.now += 31 * 24 * HOUR
    webhooks.forget_old(tx)
    webhooks.record(tx, webhooks.claim(tx, webhook.id, 30), 410, "Gone.")
    assert delivery.status == "failed"
    webhooks.forget_old(tx)
    assert told(tx, webhook) == []


def test_deleting_a_webhook_a_job_or_a_user_leaves_nothing_of_it(tx, tmp_path):
    ada = people.add_user(tx, "ada")
    first, *_ = [hook(tx, "ada") for _ in range(20)]
    with pytest.raises(TuneryError, match="up to 20"):
        hook(tx, "ada")
    job = running(tx, owner="ada", trackers=["tensorboard"])
    states.cancel(tx, job)

    def left():
        return [len(tx.scalars(select(table)).all()) for table in (Webhook, Delivery, Feed)]

    tx.delete(first)
    assert left() == [19, 19, 1]
    jobs.delete_job(tx, Storage(tmp_path), job)
    assert left() == [19, 0, 0]
    people.delete_user(tx, ada)
    assert left() == [0, 0, 0]


def test_a_tracker_gets_each_step_and_each_held_out_measure_once(tx):
    job, position = running(tx, trackers=["tensorboard"]), Position()

    def measure(number):
        progress.record(tx, None, job, HeldOutMeasured(step=number, loss=2.0), 1)

    def new():
        points = feeds.points_after(tx, job.id, position)
        for point in points:
            setattr(position, point.series, point.step)
        return [(point.step, *point.values) for point in points]

    trained = ("loss", "tokens_per_second")
    for number in (1, 2):
        step(tx, job, number)
    assert new() == [(1, *trained), (2, *trained)]
    measure(2)
    assert new() == []
    measure(0)  # as when only the report measures it
    assert new() == [(0, "eval_loss"), (2, "eval_loss")]
    progress.record(tx, None, job, TrainingStarted(step=1), 1)  # after a crash
    for number in (2, 3, 3):
        step(tx, job, number)
        measure(number)
    assert new() == [(3, *trained), (3, "eval_loss")]


def test_a_feed_has_one_holder_rests_when_it_is_done_and_warns_twice_in_a_day(tx):
    unstarted = submit(tx, trackers=["tensorboard"])
    states.cancel(tx, unstarted)
    job = running(tx, trackers=["tensorboard"])
    assert feeds.due(tx) == [(job.id, "tensorboard")]

    def claim():
        return feeds.claim(tx, job.id, "tensorboard", 30)

    def shown():
        return tracker_view(feed).status

    feed = claim()
    assert claim() is None and shown() == "sending"
    stale = Feed(job_id=job.id, type="tensorboard", attempt=feed.attempt)
    tx.now += 30
    while claim():
        feeds.failed(tx, feed, "It is down.")
        tx.now = feed.due_at or tx.now
    with pytest.raises(LeaseLost):
        feeds.held(tx, stale)
    warnings = tx.scalars(select(Event).filter_by(type="tracker_failed")).all()
    assert len(warnings) == 2 and (shown(), job.status) == ("failed", "running")

    states.fail(tx, job, ERROR)
    assert shown() == "retrying"
    as_failed = Job(status="failed", attempt=job.attempt, finished_at=job.finished_at)
    claim()
    jobs.retry(tx, job)
    finish(tx, job)
    feeds.closed(tx, feed, as_failed)  # it closed the run as failed meanwhile
    feeds.closed(tx, claim(), job)
    assert shown() == "up_to_date" and feeds.due(tx) == []


def test_a_database_from_before_webhooks_keeps_its_rows_and_its_jobs_are_announced(empty):
    with empty.engine.begin() as connection:
        command.upgrade(alembic_config(connection), "0004")
        tables = MetaData()
        tables.reflect(connection)
        for name, row in first_release_rows():
            columns = tables.tables[name].c
            kept = {column: value for column, value in row.items() if column in columns}
            connection.execute(tables.tables[name].insert().values(kept))
    before = dump(empty)
    migrate(empty)
    after = dump(empty)
    for name, rows in before.items():
        assert all(old.items() <= new.items() for old, new in zip(rows, after[name], strict=True))
    with empty.write() as tx:
        job, webhook = tx.scalars(select(Job).filter_by(id="job-running")).one(), hook(tx)
        states.cancel(tx, job)
        assert told(tx, webhook) == [("job.cancelled", job.id, None)]
        assert job_views(tx, user(tx), [job])[0].trackers == []
