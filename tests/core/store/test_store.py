from concurrent.futures import ThreadPoolExecutor

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import CheckConstraint, inspect, select, text, update
from sqlalchemy.exc import IntegrityError

from core.errors import TuneryError
from core.store import recovery, states
from core.store.database import wal_is_safe
from core.store.leases import Lease, LeaseLost
from core.store.migrate import migrate
from core.store.tables import Attempt, Base, Job
from tests.support.store_steps import plan_all, run, submit
from worker.process.redaction import Redactor

pytestmark = pytest.mark.xdist_group("store")


def queue_job(database):
    with database.write() as tx:
        job = submit(tx)
        plan_all(tx)
    return job.id


def claim(database, lease_seconds=30, worker="worker"):
    with database.write() as tx:
        job = run(tx, lease_seconds, worker)
    return job and Lease(Job, job.id, job.attempt)


def reap(database):
    with database.write() as tx:
        for work in recovery.expired(tx):
            recovery.take_back(tx, work)
        return tx.scalars(select(Job)).one()


def test_the_migrations_build_the_tables_that_the_code_declares(empty):
    migrate(empty)
    migrate(empty)
    with empty.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []
        for table in Base.metadata.sorted_tables:
            built = {
                check["name"] for check in inspect(connection).get_check_constraints(table.name)
            }
            assert built == {c.name for c in table.constraints if isinstance(c, CheckConstraint)}


def test_a_database_from_a_newer_release_is_refused(database):
    with database.write() as tx:
        tx.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(TuneryError, match="newer Tunery"):
        migrate(database)


def test_each_job_is_claimed_once_however_many_ask(database):
    queued = [queue_job(database) for _ in range(10)]
    with ThreadPoolExecutor(8) as pool:
        leases = [
            lease for lease in pool.map(lambda n: claim(database, 30, f"w{n}"), range(24)) if lease
        ]
    assert sorted(lease.id for lease in leases) == sorted(queued)


def test_a_stale_attempt_can_neither_write_nor_renew(database):
    queue_job(database)
    stale = claim(database, lease_seconds=-1)
    assert reap(database).status == "queued"
    current = claim(database)
    with database.write() as tx:
        stale.renew(tx, -1)
        assert current.row(tx).attempt == 2
        with pytest.raises(LeaseLost):
            stale.row(tx)
    assert reap(database).status == "running"


def test_only_losses_without_progress_use_up_a_jobs_attempts(database):
    job_id, statuses = queue_job(database), []
    for made_progress in (False, False, True, False, False, False):
        lease = claim(database, lease_seconds=-1)
        with database.write() as tx:
            tx.get_one(Attempt, (job_id, lease.attempt)).made_progress = made_progress
        statuses.append(reap(database).status)
    assert statuses == ["queued"] * 5 + ["failed"] and reap(database).error["code"] == "worker_lost"


def test_an_ended_job_stays_ended_and_the_database_holds_the_invariants(database):
    queue_job(database)
    for broken in ({"status": "running"}, {"status": "failed"}, {"status": "resting"}):
        with pytest.raises(IntegrityError), database.write() as tx:
            tx.execute(update(Job).values(**broken))
    with database.write() as tx:
        job = tx.scalars(select(Job)).one()
        states.cancel(tx, job)
        with pytest.raises(TuneryError, match="cancelled, which cannot become paused"):
            states.pause(tx, job)


def test_wal_is_used_only_where_it_is_known_to_be_safe():
    assert all(map(wal_is_safe, [(3, 44, 6), (3, 50, 7), (3, 51, 3), (3, 52, 0)]))
    assert not any(map(wal_is_safe, [(3, 40, 1), (3, 44, 5), (3, 45, 9), (3, 51, 2)]))


def test_a_token_split_across_reads_is_still_hidden(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "open-sesame")
    redactor = Redactor()
    said = [redactor.feed(chunk) for chunk in (b"one\nsay open-", b"sesame\nhf_" + b"a" * 34)]
    assert b"".join(said) + redactor.feed(b"", flush=True) == b"one\nsay [hidden]\n[hidden]"
