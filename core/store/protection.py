"""Says which checkpoints must be kept when space is freed."""

from sqlalchemy import ColumnElement, exists, func, or_, select

from core.store.database import Transaction
from core.store.tables import Alias, Artifact, Checkpoint, Dependency, Job

_BEST_STEP = Job.progress["best_step"].as_integer()
_LAST_STEP = Job.progress["total_steps"].as_integer()
_REASONS = {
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


def why_protected(tx: Transaction, job: Job, checkpoint: Checkpoint) -> str | None:
    """Returns why a job's checkpoint must be kept, or None if it may be removed."""
    query = select(*_REASONS.values()).select_from(Job).join(Checkpoint)
    found = tx.execute(query.where(Job.id == job.id, Checkpoint.id == checkpoint.id)).one()
    return next((reason for reason, holds in zip(_REASONS, found, strict=True) if holds), None)


def is_protected_checkpoint() -> ColumnElement[bool]:
    """Returns `why_protected` as a SQL condition, for a query that joins checkpoints to jobs."""
    return or_(*_REASONS.values())
