from core.protocol.tasks import TrainingStarted
from core.settings import Policy
from core.store import checkpoints, progress, states
from core.store.policy import set_policy
from core.store.storage import Storage
from tests.support.store_steps import plan_all, run, save, submit


def test_the_last_epochs_outlive_the_checkpoints_that_only_serve_to_resume(tx, tmp_path):
    job, _, _ = submit(tx), plan_all(tx), run(tx)
    job.plan.result["spec"]["training"] |= {"keep_epochs": 2, "batch_size": 34}
    kept = [save(tx, Storage(tmp_path), job, step) for step in range(1, 12)][-1]
    assert [checkpoint.step for checkpoint in kept] == [11, 10, 9, 6]


def test_the_best_checkpoint_outlives_pruning_and_expiry(tx, tmp_path):
    storage = Storage(tmp_path)
    set_policy(tx, Policy(checkpoint_expiry_days=1))
    plain, _, _ = submit(tx), plan_all(tx), run(tx)
    save(tx, storage, plain, 1)
    states.cancel(tx, plain)
    job, _, _ = submit(tx), plan_all(tx), run(tx)

    def kept(step, best, **more):
        return [c.step for c in save(tx, storage, job, step, best_step=best, **more)]

    assert [kept(step, 1) for step in (1, 2, 3, 4)][-1] == [4, 3, 1]
    assert kept(5, 5) == [5, 4, 1]  # 4 needs 1, should 5 prove damaged
    assert kept(6, 5) == [6, 5]
    assert kept(7, 5, ends_early=True) == [7, 6, 5]
    for resumed_from, total in ((7, 7), (6, 10)):
        progress.record(tx, storage, job, TrainingStarted(step=resumed_from), 2)
        assert job.progress["total_steps"] == total

    states.cancel(tx, job)
    tx.now += 2 * 86_400
    checkpoints.expire(tx, storage)
    assert [[c.step for c in checkpoints.newest_first(tx, j.id)] for j in (plain, job)] == [[], [5]]
