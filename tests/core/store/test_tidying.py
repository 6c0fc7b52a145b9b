"""Deleting, the limit on storage, and a clock that is set."""

import pytest

from core.errors import TuneryError
from core.store import checkpoints, deleting, jobs, people, states, usage
from core.store.clock import ClockWatch, shift_attempts
from core.store.storage import Storage
from core.store.tables import File
from tests.support import store_steps as steps


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "home")


def running(tx, **fields):
    job = steps.submit(tx, **fields)
    steps.plan_all(tx)
    assert steps.run(tx) is job
    return job


@pytest.mark.parametrize("of_checkpoint", [False, True])
def test_a_teammates_failed_child_does_not_block_deleting(tx, storage, of_checkpoint):
    for name in ("ada", "bob"):
        people.add_user(tx, name)
    parent = running(tx, owner="ada")
    [checkpoint] = steps.save(tx, storage, parent, 5)
    steps.finish(tx, parent)
    parent.shared = True
    child = running(tx, owner="bob", model=checkpoint.id if of_checkpoint else parent.id)

    def delete():
        if of_checkpoint:
            return checkpoints.delete(tx, storage, parent, checkpoint)
        return jobs.delete_job(tx, storage, parent)

    with pytest.raises(TuneryError, match=r"belongs to bob.*Ask its owner or an admin"):
        delete()
    assert (storage.home / checkpoint.path).is_dir()
    states.fail(tx, child, steps.ERROR)
    delete()
    assert not checkpoints.newest_first(tx, parent.id)
    with pytest.raises(TuneryError, match="There is no"):
        jobs.retry(tx, child)


def test_tags_cannot_take_a_user_past_the_limit(tx, storage):
    job = running(tx)  # its plan needs 1000 bytes, and each checkpoint has 100
    job.owner.max_stored_bytes = 1250
    for step in (1, 2):
        checkpoints.tag(tx, job, steps.save(tx, storage, job, step)[0], "keep")
    third, second, _ = steps.save(tx, storage, job, 3)
    assert usage.bytes_left(tx, job.owner) == 50
    with pytest.raises(TuneryError, match="Keeping the checkpoint needs about 100 bytes"):
        checkpoints.tag(tx, job, third, "keep")
    checkpoints.tag(tx, job, second, "renamed")
    checkpoints.tag(tx, job, second, None)
    checkpoints.tag(tx, job, third, "keep")
    assert usage.bytes_left(tx, job.owner) == 50


def test_the_warning_on_a_file_names_only_jobs_that_the_user_sees(tx):
    ada, _ = people.add_user(tx, "ada"), people.add_user(tx, "bob")
    details = {"filename": "a", "purpose": "", "bytes": 1, "sha256": "", "created_at": 0}
    tx.add(file := File(id="file-" + "0" * 24, owner=ada, shared=True, **details))
    steps.submit(tx, "ada")
    assert deleting.file_warning(tx, ada, file) is None
    own = steps.submit(tx, "ada", data={"train": file.id})
    steps.submit(tx, "bob", data={"train": {"sample": "tickets"}, "eval": file.id})
    assert deleting.file_warning(tx, ada, file).startswith(f"2 jobs used this file ({own.id}, …).")


@pytest.mark.parametrize("seconds", [3600, -3600])
def test_a_step_of_the_clock_is_noticed_and_not_charged(tx, seconds):
    job, clock = running(tx), ClockWatch(30)
    assert clock.step(tx.now) == clock.step(tx.now + 1) == 0 and clock.is_steady
    tx.now += seconds
    step = clock.step(tx.now)
    assert step == pytest.approx(seconds, abs=5) and not clock.is_steady
    shift_attempts(tx, "worker", step)
    job.lease_expires_at = tx.now + 30
    tx.now += 10
    steps.finish(tx, job)
    assert job.seconds_used == pytest.approx(12, abs=3)
