"""A database that the first release filled opens whole."""

import pytest
from alembic import command
from sqlalchemy import select

from api.views.jobs import job_views
from core.errors import TuneryError
from core.store import accounts, checkpoints, jobs, queue, recovery, usage
from core.store.migrate import alembic_config, migrate
from core.store.storage import Storage
from core.store.tables import Job
from tests.support.first_release import dump, fill_as_first_release
from tests.support.store_steps import plan_all, run, submit

pytestmark = pytest.mark.xdist_group("store")


def test_a_first_release_database_keeps_every_row_and_its_jobs_go_on(empty, tmp_path):
    with empty.engine.begin() as connection:
        command.upgrade(alembic_config(connection), "0001")
        fill_as_first_release(connection)
    before = dump(empty)
    migrate(empty)
    after = dump(empty)
    for name, rows in before.items():
        assert rows, f"{name} should be filled"
        for old, new in zip(rows, after[name], strict=True):
            assert all(
                new[column] == value for column, value in old.items() if "parent" not in column
            )

    storage = Storage(tmp_path)
    with empty.write() as tx:
        admin, old = accounts.user_of(tx, "old"), list(tx.scalars(select(Job).order_by(Job.number)))
        assert (admin.device_seconds, usage.stored_bytes(tx, admin)) == (60, 5 + 2 * 111)
        views = job_views(tx, admin, old)
        assert (views[0].lineage.children, views[2].lineage.ancestors) == (
            ["job-child"],
            ["job-done"],
        )
        with pytest.raises(TuneryError, match="job-child"):
            checkpoints.delete(tx, storage, old[0], checkpoints.newest_first(tx, "job-done")[0])
        assert recovery.reap(tx, storage) == ["job-running"]
        jobs.retry(tx, old[3])
        new = submit(tx)
        plan_all(tx)
        assert len(queue.read_queue(tx).snapshot.waiting) == 4 and new.number == 5
        assert run(tx) is old[1] and (old[1].attempt, old[1].plan.prepared_attempt) == (2, 2)
