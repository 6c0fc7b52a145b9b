import pytest
from sqlalchemy import select

from api.views.lineage import lineages
from core.errors import TuneryError
from core.protocol.tasks import (
    HeldOutMeasured,
    Rollout,
    StepDone,
    TrainingStarted,
)
from core.store import jobs, plans, progress, states
from core.store.storage import Storage
from core.store.tables import Event, File, Metric, Sample
from tests.support.store_steps import ERROR, SPEC, finish, plan_all, run, save, submit, user

pytestmark = pytest.mark.xdist_group("store")


def graded_by(*models):
    graders = ["exact", *({"type": "reward_model", "model": model} for model in models)]
    return SPEC | {"algorithm": {"name": "ppo", "graders": graders}}


def test_a_chain_is_checked_at_once_and_each_job_planned_again_when_its_parent_succeeds(tx):
    first = submit(tx)
    second = submit(tx, model=first.id)
    third = submit(tx, model=second.id)
    assert plans.claim(tx, "worker", 30) is first.plan and plans.claim(tx, "worker", 30) is None
    plans.release(first.plan)
    assert plan_all(tx) == [first.id, second.id, third.id]
    assert [job.status for job in (first, second, third)] == ["queued", "waiting", "waiting"]

    finish(tx, first)
    assert (second.status, third.status, run(tx)) == ("validating", "waiting", None)
    assert plan_all(tx) == [second.id] and second.status == "queued"
    shown = lineages(tx, user(tx), [second.id, third.id])
    assert shown[third.id].ancestors == [second.id, first.id]
    assert (shown[second.id].children, shown[third.id].children) == ([third.id], [])


@pytest.mark.parametrize("how", ["failed: It broke.", "was cancelled."])
def test_the_end_of_a_job_fails_all_that_waits_on_it_with_the_reason(tx, how):
    chain = [submit(tx)]
    for _ in range(2):
        chain.append(submit(tx, model=chain[-1].id))
    plan_all(tx)
    chain.append(submit(tx, model=chain[-1].id))
    lone = plans.request(tx, user(tx), "plan", graded_by(chain[1].id))
    states.fail(tx, chain[0], ERROR) if "failed" in how else states.cancel(tx, chain[0])
    for waiting in (*chain[1:], lone):
        assert (waiting.status, waiting.error["code"]) == ("failed", "dependency_failed")
        assert waiting.error["message"].endswith(f"{chain[0].id} {how}")
    assert (chain[1].error["param"], lone.error["param"]) == ("model", "algorithm.graders.1.model")
    assert plan_all(tx) == []
    with pytest.raises(TuneryError, match="can still succeed"):
        submit(tx, model=chain[0].id)


def test_what_a_waiting_job_or_a_grader_needs_cannot_be_deleted_or_pruned(tx, tmp_path):
    storage, parent = Storage(tmp_path), submit(tx)
    details = {"filename": "a", "purpose": "", "bytes": 1, "sha256": "", "created_at": 0}
    tx.add(file := File(id="file-1", owner=user(tx), **details))
    child = submit(tx, model=parent.id, data={"train": file.id})
    plan_all(tx)
    with pytest.raises(TuneryError, match=f"{child.id} has still to be planned"):
        jobs.delete_file(tx, storage, file)

    run(tx)
    [first] = save(tx, storage, parent, 1)
    grading = plans.request(tx, user(tx), "plan", graded_by(first.id, "a/hub-model"))
    save(tx, storage, parent, 2)
    assert [checkpoint.step for checkpoint in save(tx, storage, parent, 3, keep=1)] == [3, 1]
    with pytest.raises(TuneryError, match="has succeeded") as refusal:
        plans.request(tx, user(tx), "grade", graded_by(parent.id)["algorithm"])
    assert refusal.value.param == "graders.1.model"

    finish(tx, parent)
    states.cancel(tx, child)
    jobs.delete_file(tx, storage, file)
    jobs.delete_job(tx, storage, child)
    with pytest.raises(TuneryError, match=grading.id):
        jobs.delete_job(tx, storage, parent)
    plan_all(tx)
    jobs.delete_job(tx, storage, parent)


def test_samples_are_replaced_on_resume_and_held_out_measures_join_their_step(tx, tmp_path):
    job = submit(tx)
    plan_all(tx)
    run(tx)

    def step(number, *completions):
        samples = [Rollout(prompt="?", completion=c, reward=1, scores={}) for c in completions]
        metrics = {"loss": 0.0, "tokens_per_second": 1, "reward": 0.25}
        return StepDone(step=number, metrics=metrics, seconds_left=0, samples=samples)

    held_out = HeldOutMeasured(step=2, loss=None, metrics={"eval_reward": 0.5})
    updates = [step(1, "a\0"), step(2, "b", "c"), TrainingStarted(step=1), step(2, "d"), held_out]
    for update in updates:
        progress.record(tx, Storage(tmp_path), job, update, 1)
    stored = tx.scalars(select(Sample).order_by(Sample.step))
    assert [sample.rollout["completion"] for sample in stored] == ["a\0", "d"]
    assert tx.get(Metric, (job.id, 2)).values["eval_reward"] == job.progress["eval_reward"] == 0.5
    said = tx.scalars(select(Event).where(Event.type == "held_out")).one()
    assert said.message == "Held out, at step 2: reward 0.5000."
    assert said.data == {"step": 2, "eval_reward": 0.5}
