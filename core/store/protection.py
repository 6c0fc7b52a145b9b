"""Says which jobs and checkpoints must be kept when space is freed."""

from sqlalchemy import ColumnElement, exists, func, or_, select

from core.store.database import Transaction
from core.store.tables import Alias, Artifact, Checkpoint, Dependency, Job

_BEST_STEP = Job.progress["best_step"].as_integer()
_LAST_STEP = Job.progress["total_steps"].as_integer()
_CHECKPOINT_REASONS = {
    "An alias points at it or at its job.": exists().where(
        Alias.job_id == Job.id,
        Alias.checkpoint_id.is_(None) | (Alias.checkpoint_id == Checkpoint.id),
    ),
    "Another job needs it or its job.": exists().where(
        Dependency.needed_id == Job.id,
        Dependency.checkpoint_id.is_(None) | (Dependency.checkpoint_id == Checkpoint.id),
    ),
    "It is tagged.": Checkpoint.tag.is_not(None),
    "It is the job's best.": Checkpoint.step == func.coalesce(_BEST_STEP, 0),
    "No export has its weights in a form that can be loaded again.": (
        (Job.status == "succeeded")
        & (Checkpoint.step == func.coalesce(_BEST_STEP, _LAST_STEP, 0))
        & exists().where(Artifact.job_id == Job.id, Artifact.name == "gguf")
        & ~exists().where(Artifact.job_id == Job.id, Artifact.name.in_(("merged", "adapter")))
    ),
}
_JOB_REASONS = {
    "An alias points at it or at one of its checkpoints.": exists().where(Alias.job_id == Job.id),
    "Another job needs it.": exists().where(Dependency.needed_id == Job.id),
    "It has a tagged checkpoint.": exists().where(
        Checkpoint.job_id == Job.id, Checkpoint.tag.is_not(None)
    ),
}


def why_protected(tx: Transaction, job: Job, checkpoint: Checkpoint | None = None) -> str | None:
    """Returns why a job, or this checkpoint of it, must be kept. None if it may be removed."""
    reasons = _CHECKPOINT_REASONS if checkpoint else _JOB_REASONS
    query = select(*reasons.values()).select_from(Job).where(Job.id == job.id)
    if checkpoint:
        query = query.join(Checkpoint).where(Checkpoint.id == checkpoint.id)
    holding = zip(reasons, tx.execute(query).one(), strict=True)
    return next((reason for reason, holds in holding if holds), None)


def is_protected_checkpoint() -> ColumnElement[bool]:
    """Returns `why_protected` as a SQL condition, for a query that joins checkpoints to jobs."""
    return or_(*_CHECKPOINT_REASONS.values())
