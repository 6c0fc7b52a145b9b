"""How the queue treats a job whose graders run in its owner's process."""

import pytest
from sqlalchemy import select

from core.protocol.calls import TrialCall
from core.protocol.grading import UNMEASURED
from core.spec.sweep import SweepSpec
from core.store import connections, handler_trials, queue, sweeps
from core.store.handler_trials import Outcome
from core.store.storage import Storage
from core.store.tables import ClientConnection, Event
from tests.support.store_steps import SPEC, add_worker, plan_all, run, save, submit, user

SQL = "grader/sql"
RL = {"name": "grpo", "graders": [{"type": "client", "name": "sql"}]}


@pytest.fixture
def storage(tmp_path):
    return Storage(tmp_path / "home")


def connect(tx, storage, job, sha256="a" * 64):
    return connections.open_connection(tx, storage, user(tx), [job.id], {SQL: sha256})


def events(tx, kind):
    return list(tx.scalars(select(Event.message).filter_by(type=kind).order_by(Event.number)))


def test_a_job_without_its_process_holds_up_no_other_and_keeps_its_turn(tx, storage):
    add_worker(tx)
    job, later = submit(tx, algorithm=RL), submit(tx)
    plan_all(tx)
    assert job.status == "waiting"
    handler_trials.judge(tx, job, SQL, [], {})
    assert job.status == "queued" and [*queue.decide(tx).decision.starts] == [later.id]
    connection = connect(tx, storage, job)
    assert [*queue.decide(tx).decision.starts] == [job.id]
    tx.now += connections.LEASE_SECONDS
    assert queue.read_queue(tx).awaited_handlers == {job.id: [SQL]}
    connections.renew(tx, storage, connection)
    assert queue.read_queue(tx).awaited_handlers == {}
    connections.note_hang_up(tx, connection)
    tx.now += connections.HANG_UP_SECONDS + connections.KEEP_SECONDS + 1
    connections.forget_old(tx, storage)
    assert tx.scalar(select(ClientConnection)) is None


def test_the_hash_follows_the_process_that_gets_the_calls(tx, storage):
    job = submit(tx, algorithm=RL)
    old = connect(tx, storage, job)
    job.started_at = tx.now
    new = connect(tx, storage, job, "b" * 64)
    connections.renew(tx, storage, old)
    assert job.code_hashes == {SQL: "b" * 64} and len(events(tx, "code_changed")) == 1
    connections.close(tx, storage, new)
    connections.renew(tx, storage, old)
    assert "was bbbbbbbbbbbb, and is now aaaaaaaaaaaa" in events(tx, "code_changed")[1]


@pytest.mark.parametrize(("made_up", "status"), [("", "queued"), (None, "failed")])
def test_a_trial_fails_a_job_only_on_the_rows_own_completions(tx, made_up, status):
    job = submit(tx, algorithm=RL)
    plan_all(tx)
    call = TrialCall(id="0", handler=SQL, method="grade", payload={}, line=3, made_up=made_up)
    handler_trials.judge(tx, job, SQL, [call], {"0": Outcome(float("nan"), None)})
    said = job.error["message"] if job.error else events(tx, "plan_warning")[0]
    assert job.status == status and "no finite number" in said


def test_a_sweeps_round_is_not_over_while_its_checkpoint_lacks_the_measure(tx, storage):
    sweep = sweeps.submit(tx, user(tx), SweepSpec(spec=SPEC, grid={"lora.r": [4, 8]}))
    plan_all(tx)
    job = run(tx)
    [trial] = [each for each in sweep.trials if each.job is job]
    [checkpoint] = save(tx, storage, job, sweeps.pause_step(trial))
    assert sweeps.has_finished_round(tx, trial)
    checkpoint.manifest = {"files": {UNMEASURED: {"bytes": 0, "sha256": ""}}}
    assert not sweeps.has_finished_round(tx, trial)
