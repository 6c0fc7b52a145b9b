"""How the store treats a `predict` job, and a job that reads its predictions."""

import pytest

from core.errors import TuneryError
from core.protocol.tasks import RowsAnswered
from core.store import jobs, progress, queue, recovery, references
from core.store.storage import Storage
from tests.support.store_steps import finish, plan_all, run, submit

PREDICT = {"algorithm": "predict", "data": {"eval": {"sample": "tickets"}}}


def started(tx):
    job = submit(tx, **PREDICT)
    plan_all(tx)
    job.plan.result = job.plan.result | {"prediction": {"references": 0}, "sampled_at_once": 8}
    assert run(tx) is job
    return job


def test_it_yields_between_rows_and_its_slice_starts_with_its_first_new_row(tx):
    job = started(tx)
    progress.record(tx, None, job, RowsAnswered(rows=2, saved_bytes=50), 1)
    [running] = queue.read_queue(tx).snapshot.running
    assert running.can_yield and running.training_since is None

    progress.record(tx, None, job, RowsAnswered(rows=4, saved_bytes=90, seconds_per_row=3), 1)
    assert queue.read_queue(tx).snapshot.running[0].training_since == tx.now
    assert (job.progress["seconds_left"], job.stored_bytes) == (18, 90)

    submit(tx, resources={"priority": "high"})
    plan_all(tx)
    assert queue.decide(tx).stops == {job.id: "priority"}


def test_out_of_memory_it_writes_fewer_completions_at_once(tx):
    job = started(tx)
    progress.record(tx, None, job, RowsAnswered(rows=0, saved_bytes=0), 1)
    assert recovery.retry_in_less_memory(tx, job)
    assert (job.status, job.plan.result["sampled_at_once"]) == ("queued", 4)


def test_predictions_are_data_once_they_exist_and_stay_while_a_plan_needs_them(tx, tmp_path):
    job = started(tx)
    data = {"train": {"predictions": job.id}}
    with pytest.raises(TuneryError, match="exist once it succeeds"):
        references.check(tx, job.owner, {"data": data}, can_wait=True)
    finish(tx, job)
    student = submit(tx, data=data)
    with pytest.raises(TuneryError, match=f"{student.id} has still to be planned"):
        jobs.delete_job(tx, Storage(tmp_path), job)
    with pytest.raises(TuneryError, match="makes no predictions"):
        submit(tx, data={"train": {"predictions": student.id}})


def test_a_merge_has_the_data_settings_of_the_job_that_it_merged(tx):
    job = submit(tx)
    job.plan.result = {"spec": {"data": {"system_prompt": "Be brief."}}}
    merge = {"spec": {"data": None}, "start": {"parent": job.id}}
    assert references.trained_data(tx, merge) == {"system_prompt": "Be brief."}
