"""Looks up the ids in a spec: its uploads, and the jobs and checkpoints that it names as models."""

import re
from pathlib import Path

from sqlalchemy import select

from core.errors import TuneryError
from core.protocol.tasks import Parent, PendingParent
from core.spec.algorithms import kind_of
from core.spec.inputs import inputs_of
from core.spec.plan import Plan
from core.store.accounts import find, visible_to
from core.store.checkpoints import result_step
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import Artifact, Checkpoint, Dependency, File, Job, Json, User


def file_ids(spec: Json) -> dict[str, str]:
    """Returns the ids of the uploads that a spec names, by field."""
    return {d.param: d.value for d in inputs_of(spec, "data") if isinstance(d.value, str)}


def model_ids(spec: Json) -> dict[str, str]:
    """Returns the ids of the jobs and checkpoints that a spec or a grader trial names, by field."""
    named = inputs_of(spec, "model")
    return {m.param: m.value for m in named if re.fullmatch(r"(job|ckpt)-[^/]+", m.value)}


def files(tx: Transaction, storage: Storage, user: User, spec: Json) -> dict[str, Path]:
    """Returns the path of each upload that the spec names, by id."""
    return {
        file_id: storage.file(find(tx, user, File, file_id, param).id)
        for param, file_id in file_ids(spec).items()
    }


def check(tx: Transaction, user: User, spec: Json, *, can_wait: bool) -> list[Dependency]:
    """Returns the jobs that the spec depends on.

    It refuses an id that the user cannot see, and a job that will not make a model.
    """
    for param, file_id in file_ids(spec).items():
        find(tx, user, File, file_id, param)
    found = []
    for param, named in model_ids(spec).items():
        row = _find_model(tx, user, named, param)
        if isinstance(row, Checkpoint):
            found.append(Dependency(param=param, needed_id=row.job_id, checkpoint_id=row.id))
            continue
        if not kind_of(row.spec).makes_model:
            message = f"{row.id} is an evaluation, which makes no model. Name what it evaluates."
            raise TuneryError(message, code="invalid_reference", param=param)
        if row.status in ("failed", "cancelled") or not (can_wait or row.status == "succeeded"):
            raise TuneryError(
                f"The status of {row.id} is {row.status}. Name a job that "
                f"{'can still succeed' if can_wait else 'has succeeded'}, or one of this job's "
                "checkpoints.",
                code="invalid_reference",
                param=param,
            )
        found.append(Dependency(param=param, needed_id=row.id))
    return found


def models(
    tx: Transaction, storage: Storage, user: User, spec: Json
) -> dict[str, Parent | PendingParent]:
    """Returns the files, or else the plan, of each job and checkpoint in the spec, by field."""
    return {
        param: _as_parent(tx, storage, _find_model(tx, user, named, param))
        for param, named in model_ids(spec).items()
    }


def _find_model(tx: Transaction, user: User, named: str, param: str) -> Job | Checkpoint:
    if named.startswith("job-"):
        return find(tx, user, Job, named, param)
    visible = select(Checkpoint).join(Job).where(visible_to(user, Job))
    checkpoint = tx.scalar(visible.where(Checkpoint.id == named))
    if checkpoint is None:
        raise TuneryError(
            f"There is no checkpoint '{named}'. A job keeps only its latest, and those "
            "that are tagged: see GET /v1/jobs/{id}/checkpoints.",
            code="invalid_reference",
            param=param,
        )
    return checkpoint


def _as_parent(tx: Transaction, storage: Storage, row: Job | Checkpoint) -> Parent | PendingParent:
    if isinstance(row, Checkpoint):
        job = tx.scalars(select(Job).where(Job.id == row.job_id)).one()
        return Parent(id=row.id, weights=storage.home / row.path, **_made_by(storage, job))
    if row.status == "succeeded":
        return _result_of(tx, storage, row)
    assert row.plan.prepared_attempt, "a plan is claimed only once those that it needs are made"
    prepared = storage.prepared(row.id, row.plan.prepared_attempt)
    return PendingParent(id=row.id, plan=Plan.model_validate(row.plan.result), prepared=prepared)


def _result_of(tx: Transaction, storage: Storage, job: Job) -> Parent:
    artifacts = tx.scalars(select(Artifact).where(Artifact.job_id == job.id))
    folders = {artifact.name: storage.home / artifact.path for artifact in artifacts}
    # The checkpoint has the unrounded weights, and has the adapter even if that was not exported.
    is_result = (Checkpoint.job_id == job.id) & (Checkpoint.step == result_step(job))
    checkpoint = tx.scalar(select(Checkpoint.path).where(is_result))
    weights = folders.get("adapter") or (storage.home / checkpoint if checkpoint else None)
    return Parent(
        id=job.id,
        weights=weights or folders["merged"],
        merged=folders.get("merged"),
        **_made_by(storage, job),
    )


def _made_by(storage: Storage, job: Job) -> Json:
    return {"plan": job.plan.result, "job_folder": storage.job(job.id)}
