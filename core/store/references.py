"""The ids inside a spec: uploads, and the job or checkpoint that it starts from."""

import re
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import select

from core.errors import TuneryError
from core.spec.protocol import Parent
from core.store.accounts import find, visible_to
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import Artifact, Checkpoint, File, Job, Json, User


@dataclass(frozen=True)
class References:
    files: dict[str, Path]
    parent: Parent | None = None
    parent_job_id: str | None = None
    parent_checkpoint_id: str | None = None


def file_ids(spec: Json) -> dict[str, str]:
    """The uploads that a spec names, by field."""
    data = spec.get("data") or {}
    return {f"data.{key}": data[key] for key in ("train", "eval") if isinstance(data.get(key), str)}


def resolve(tx: Transaction, storage: Storage, user: User, spec: Json) -> References:
    files = {
        file_id: storage.file(find(tx, user, File, file_id, param).id)
        for param, file_id in file_ids(spec).items()
    }
    model = spec["model"]
    if re.fullmatch(r"ckpt-[^/]+", model):
        checkpoint = _checkpoint(tx, user, model)
        parent = Parent(id=model, weights=storage.home / checkpoint.path)
        return References(files, parent, checkpoint.job_id, checkpoint.id)
    if re.fullmatch(r"job-[^/]+", model):
        return References(
            files, _result_of(tx, storage, find(tx, user, Job, model, "model")), model
        )
    return References(files)


def _checkpoint(tx: Transaction, user: User, checkpoint_id: str) -> Checkpoint:
    named = select(Checkpoint).join(Job).where(Checkpoint.id == checkpoint_id)
    checkpoint = tx.scalar(named.where(visible_to(user, Job)))
    if checkpoint is None:
        raise TuneryError(
            f"There is no checkpoint '{checkpoint_id}'. A job keeps only its latest, and those "
            "that are tagged: see GET /v1/jobs/{id}/checkpoints.",
            code="invalid_reference",
            param="model",
        )
    return checkpoint


def _result_of(tx: Transaction, storage: Storage, job: Job) -> Parent:
    if job.status != "succeeded":
        raise TuneryError(
            f"The status of {job.id} is {job.status}. Name a job that has succeeded, or one of "
            "this job's checkpoints.",
            code="invalid_reference",
            param="model",
        )
    artifacts = tx.scalars(select(Artifact).where(Artifact.job_id == job.id))
    folders = {artifact.name: storage.home / artifact.path for artifact in artifacts}
    # The last checkpoint has the weights unrounded, and the adapter whether exported or not.
    last = (
        select(Checkpoint.path).where(Checkpoint.job_id == job.id).order_by(Checkpoint.step.desc())
    )
    checkpoint = tx.scalar(last.limit(1))
    weights = folders.get("adapter") or (storage.home / checkpoint if checkpoint else None)
    return Parent(id=job.id, weights=weights or folders["merged"], merged=folders.get("merged"))
