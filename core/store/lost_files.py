"""Recovers a job whose files are older or newer than the database.

That happens when the two were copied at different moments, and then restored.
"""

from core.folders import is_complete
from core.store import checkpoints, dependencies, plans, states, usage
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import Job, Json

# If a new plan agrees with the old on these, it trains the same rows in the same way.
_SAME_TRAINING = ("spec", "start", "data_sha256", "rows", "tokens", "steps")


def plan_again_if_lost(tx: Transaction, storage: Storage, job: Job) -> bool:
    """Sends an unfinished job back to planning if its tokens are gone. Returns whether it did."""
    plan = job.plan
    if job.status in states.ENDED or plan.status != "succeeded" or not plan.prepared_attempt:
        return False
    if is_complete(storage.prepared(job.id, plan.prepared_attempt)):
        return False
    why = "The files that its plan prepared are missing."
    if job.status == "running":
        states.requeue(tx, job, "files_missing", why, "warn")
    plans.release(plan)
    plan.prepared_attempt, plan.lost_attempts = None, 0
    states.follow_plan(tx, job, f"{why} ")
    return True


def trains_alike(old: Json, new: Json) -> bool:
    return all(old.get(field) == new.get(field) for field in _SAME_TRAINING)


def start_over(tx: Transaction, storage: Storage, job: Job, why: str) -> None:
    """Resets a job to step 0 and drops its checkpoints, except tagged or needed ones."""
    if not checkpoints.newest_first(tx, job.id):
        return
    needed = dependencies.needed_checkpoints(tx, job.id)
    for checkpoint in checkpoints.newest_first(tx, job.id):
        is_there = (storage.home / checkpoint.path).is_dir()
        if not is_there or (checkpoint.tag is None and checkpoint.id not in needed):
            checkpoints.drop(tx, storage, checkpoint)
    states.set_progress(job, step=0, best_step=None)
    states.add_event(tx, job, "started_over", f"{why} Training starts again at step 0.", "warn")
    usage.recount_bytes(tx, job)
