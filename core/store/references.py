"""Looks up the ids in a spec: its uploads, and the jobs and checkpoints that it names as models."""

import re
from pathlib import Path

from sqlalchemy import ColumnElement, select

from core.errors import TuneryError
from core.protocol.predictions import ARTIFACT
from core.protocol.tasks import Parent, PendingParent
from core.spec.algorithms import kind_of
from core.spec.inputs import inputs_of
from core.store.accounts import find, visible_to
from core.store.checkpoints import result_step
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import Artifact, Checkpoint, Dependency, File, Job, Json, User


def file_ids(spec: Json) -> dict[str, str]:
    """Returns the ids of the uploads that a spec names, by field."""
    return {d.param: d.value for d in inputs_of(spec, "data") if isinstance(d.value, str)}


def prediction_ids(spec: Json) -> dict[str, str]:
    """Returns the ids of the jobs whose predictions a spec reads as data, by field."""
    sources = (d for d in inputs_of(spec, "data") if isinstance(d.value, dict))
    return {d.param: d.value["predictions"] for d in sources if "predictions" in d.value}


def model_ids(spec: Json) -> dict[str, str]:
    """Returns the ids of the jobs and checkpoints that a spec or a grader trial names, by field."""
    named = inputs_of(spec, "model")
    return {m.param: m.value for m in named if re.fullmatch(r"(job|ckpt)-[^/]+", m.value)}


def files(tx: Transaction, storage: Storage, user: User, spec: Json) -> dict[str, Path]:
    """Returns the path of each upload and each folder of predictions in the spec, by id."""
    uploads = {
        file_id: storage.file(find(tx, user, File, file_id, param).id)
        for param, file_id in file_ids(spec).items()
    }
    return uploads | {
        job_id: storage.artifact(_find_predictions(tx, user, job_id, param).id, ARTIFACT)
        for param, job_id in prediction_ids(spec).items()
    }


def check(tx: Transaction, user: User, spec: Json, *, can_wait: bool) -> list[Dependency]:
    """Returns the jobs that the spec depends on.

    It refuses an id that the user cannot see, and a job that will not make a model.
    """
    for param, file_id in file_ids(spec).items():
        find(tx, user, File, file_id, param)
    for param, job_id in prediction_ids(spec).items():
        _find_predictions(tx, user, job_id, param)
    found = []
    for param, named in model_ids(spec).items():
        row = _find_model(tx, user, named, param)
        if isinstance(row, Checkpoint):
            found.append(Dependency(param=param, needed_id=row.job_id, checkpoint_id=row.id))
            continue
        if not kind_of(row.spec).makes_model:
            message = f"{row.id} makes no model. Name the one that it ran: {row.spec['model']}."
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


def trained_data(tx: Transaction, plan: Json) -> Json | None:
    """Returns a plan's `data` settings. A merge has those of the job that it merged."""
    if data := plan["spec"].get("data"):
        return dict(data)
    parent = plan["start"].get("parent")
    job = tx.scalar(select(Job).where(is_job_of(parent))) if parent else None
    return trained_data(tx, job.plan.result) if job and job.plan.result else None


def is_job_of(named: str) -> ColumnElement[bool]:
    """Returns the SQL condition that a job has this id, or the checkpoint with this id."""
    if named.startswith("job-"):
        return Job.id == named
    return Job.id == select(Checkpoint.job_id).where(Checkpoint.id == named).scalar_subquery()


def _find_predictions(tx: Transaction, user: User, job_id: str, param: str) -> Job:
    job = find(tx, user, Job, job_id, param)
    if not kind_of(job.spec).answers_rows:
        message = f'{job.id} makes no predictions. Name a job with "algorithm": "predict".'
    elif job.status != "succeeded":
        message = f"The status of {job.id} is {job.status}. Its predictions exist once it succeeds."
    else:
        return job
    raise TuneryError(message, code="invalid_reference", param=param)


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
        return Parent(id=row.id, weights=storage.home / row.path, **_made_by(tx, storage, job))
    if row.status == "succeeded":
        return _result_of(tx, storage, row)
    assert row.plan.prepared_attempt, "a plan is claimed only once those that it needs are made"
    prepared = storage.prepared(row.id, row.plan.prepared_attempt)
    return PendingParent(id=row.id, prepared=prepared, **_planned(tx, row))


def _result_of(tx: Transaction, storage: Storage, job: Job) -> Parent:
    artifacts = tx.scalars(select(Artifact).where(Artifact.job_id == job.id))
    folders = {artifact.name: storage.home / artifact.path for artifact in artifacts}
    # The checkpoint has the unrounded weights, and has the adapter even if that was not exported.
    is_result = (Checkpoint.job_id == job.id) & (Checkpoint.step == result_step(job))
    checkpoint = tx.scalar(select(Checkpoint.path).where(is_result))
    weights = folders.get("adapter") or (storage.home / checkpoint if checkpoint else None)
    if not (weights or "merged" in folders):
        raise TuneryError(
            f"{job.id} has only a GGUF file, which Tunery cannot load. Name the model that it was "
            f"made from: {job.spec['model']}.",
            code="invalid_reference",
            param="model",
        )
    return Parent(
        id=job.id,
        weights=weights or folders["merged"],
        merged=folders.get("merged"),
        **_made_by(tx, storage, job),
    )


def _made_by(tx: Transaction, storage: Storage, job: Job) -> Json:
    return _planned(tx, job) | {"job_folder": storage.job(job.id)}


def _planned(tx: Transaction, job: Job) -> Json:
    plan = job.plan.result
    has_data = not plan or plan["spec"].get("data")
    return {"plan": plan, "merged_data": None if has_data else trained_data(tx, plan or {})}
