"""The lineage of a page of jobs, in a few queries."""

from sqlalchemy import select

from api.schemas.jobs import DependencyView, Lineage
from core.store import dependencies
from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.tables import Dependency, Job, PlanRequest, User


def lineages(tx: Transaction, user: User, job_ids: list[str]) -> dict[str, Lineage]:
    needs = dependencies.of_jobs(tx, job_ids)
    while unread := {d.needed_id for row in needs.values() for d in row} - needs.keys():
        needs |= dependencies.of_jobs(tx, unread)
    parents = {job: d.needed_id for job, row in needs.items() for d in row if d.param == "model"}
    children = _children(tx, user, job_ids)
    return {
        job_id: Lineage(
            ancestors=_ancestors(job_id, parents),
            dependencies=[
                DependencyView(param=d.param, job_id=d.needed_id, checkpoint_id=d.checkpoint_id)
                for d in needs[job_id]
            ],
            children=list(children[job_id]),
        )
        for job_id in job_ids
    }


def _ancestors(job_id: str, parents: dict[str, str]) -> list[str]:
    line = [job_id]
    while line[-1] in parents:
        line.append(parents[line[-1]])
    return line[1:]


def _children(tx: Transaction, user: User, job_ids: list[str]) -> dict[str, dict[str, None]]:
    rows = tx.execute(
        select(Dependency.needed_id, Job.id, Job.number, visible_to(user, Job))
        .join(PlanRequest, PlanRequest.id == Dependency.plan_id)
        .join(Job, Job.id == PlanRequest.job_id)
        .where(Dependency.needed_id.in_(job_ids))
    )
    children: dict[str, dict[str, None]] = {job_id: {} for job_id in job_ids}
    # Sorted and filtered here, or the database may start from all of the user's jobs.
    for needed_id, child_id, _, is_visible in sorted(rows, key=lambda row: row.number):
        if is_visible:
            children[needed_id][child_id] = None
    return children
