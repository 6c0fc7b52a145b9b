"""Checks what depends on a job, a checkpoint or a file before it is deleted."""

from sqlalchemy import ColumnElement, delete, select

from core.errors import TuneryError
from core.store import dependencies, states
from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.tables import Alias, Dependency, File, Job, PlanRequest, User

_JOBS_NAMED = 3


def check_aliases(tx: Transaction, job: Job, *conditions: ColumnElement[bool]) -> None:
    """Raises if an alias points at this job, or at the part that `conditions` select."""
    named = select(Alias).where(Alias.job_id == job.id, *conditions).order_by(Alias.name)
    if alias := tx.scalar(named.limit(1)):
        is_own = alias.owner_id == job.owner_id
        whose = "" if is_own else f", which belongs to {alias.owner.name},"
        fix = "Move or delete it first" if is_own else "Ask its owner or an admin to move it"
        message = f"The alias {alias.name}{whose} points at {alias.model}, and needs this. {fix}."
        raise TuneryError(message, code="conflict")


def check_dependents(tx: Transaction, job: Job, *conditions: ColumnElement[bool]) -> list[Job]:
    """Raises if another job or plan needs this job, or the part that `conditions` select.

    A teammate's failed or cancelled job does not block the deletion, because this job's owner could
    neither see nor delete it, unless a job or an alias needs one of its checkpoints. Returns the
    jobs that do not block it, for `detach`.
    """
    named = select(Dependency.plan_id).where(Dependency.needed_id == job.id, *conditions)
    given_up = []
    for plan in tx.scalars(select(PlanRequest).where(PlanRequest.id.in_(named))).all():
        child = states.job_of(tx, plan)
        if child is None:
            message = f"{plan.id} is being made from this job. Wait for that plan."
            raise TuneryError(message, code="conflict")
        is_own = child.owner_id == job.owner_id
        has_given_up = child.status in ("failed", "cancelled")
        if is_own or not has_given_up or dependencies.needed_checkpoints(tx, child.id):
            whose = "" if is_own else f", which belongs to {child.owner.name},"
            fix = "Delete that one first" if is_own else "Ask its owner or an admin to delete it"
            raise TuneryError(
                f"{child.id}{whose} starts from this job or grades by it, and may need its "
                f"weights. {fix}.",
                code="conflict",
            )
        given_up.append(child)
    return given_up


def detach(tx: Transaction, children: list[Job], deleted_id: str) -> None:
    """Removes the jobs' dependencies, and tells each that something it needs was deleted.

    A retry of such a job checks its spec again, and is refused.
    """
    for child in children:
        states.close_plan(tx, child.plan, child.plan.error)
        tx.execute(delete(Dependency).where(Dependency.plan_id == child.plan.id))
        message = f"{deleted_id} was deleted. This job needs it, so it cannot be retried."
        states.add_event(tx, child, "dependency_deleted", message, "warn", id=deleted_id)


def file_warning(tx: Transaction, user: User, file: File) -> str | None:
    """Returns a warning if jobs have used the file. It names only jobs that the user can see."""
    data = Job.spec["data"]  # As text, a list of sources holds the id too.
    uses = data["train"].as_string().contains(file.id) | data["eval"].as_string().contains(file.id)
    query = select(Job.id, visible_to(user, Job)).where(uses).order_by(Job.number.desc())
    found = tx.execute(query).all()
    if not found:
        return None
    named = [job_id for job_id, is_visible in found if is_visible][:_JOBS_NAMED]
    which = f" ({', '.join(named)}{', …' * (len(named) < len(found))})" if named else ""
    count = "1 job" if len(found) == 1 else f"{len(found)} jobs"
    return (
        f"{count} used this file{which}. The results stay, but without the file a job cannot be "
        "submitted again as it was, or evaluated again."
    )
