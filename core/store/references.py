"""The ids inside a spec: uploads, and the jobs or checkpoints that it starts from or grades by."""

import re
from pathlib import Path

from sqlalchemy import select

from core.errors import TuneryError
from core.protocol.tasks import Parent, PendingParent
from core.spec.plan import Plan
from core.store.accounts import find, visible_to
from core.store.checkpoints import result_step
from core.store.database import Transaction
from core.store.storage import Storage
from core.store.tables import Artifact, Checkpoint, Dependency, File, Job, Json, User


def file_ids(spec: Json) -> dict[str, str]:
    """The uploads that a spec names, by field."""
    data = spec.get("data") or {}
    return {f"data.{key}": data[key] for key in ("train", "eval") if isinstance(data.get(key), str)}


def model_ids(spec: Json) -> dict[str, str]:
    """The jobs and checkpoints that a spec, or a trial of graders, names, by field."""
    algorithm = spec["algorithm"] if isinstance(spec.get("algorithm"), dict) else {}
    named = {"model": spec.get("model"), "algorithm.baseline": algorithm.get("baseline")}
    with_graders = {
        "": spec,
        "algorithm.": algorithm,
        "algorithm.objective.": algorithm.get("objective"),
        "evaluation.": spec.get("evaluation"),
    }
    for prefix, section in with_graders.items():
        graders = section.get("graders") if isinstance(section, dict) else None
        for index, grader in enumerate(graders or []):
            if isinstance(grader, dict) and grader.get("type") == "reward_model":
                named[f"{prefix}graders.{index}.model"] = grader.get("model")
    return {k: v for k, v in named.items() if v and re.fullmatch(r"(job|ckpt)-[^/]+", v)}


def files(tx: Transaction, storage: Storage, user: User, spec: Json) -> dict[str, Path]:
    return {
        file_id: storage.file(find(tx, user, File, file_id, param).id)
        for param, file_id in file_ids(spec).items()
    }


def check(tx: Transaction, user: User, spec: Json, *, can_wait: bool) -> list[Dependency]:
    """Refuses an id that the user cannot see, or a job that will give no model."""
    for param, file_id in file_ids(spec).items():
        find(tx, user, File, file_id, param)
    found = []
    for param, named in model_ids(spec).items():
        row = _find_model(tx, user, named, param)
        if isinstance(row, Checkpoint):
            found.append(Dependency(param=param, needed_id=row.job_id, checkpoint_id=row.id))
            continue
        if evaluates(row):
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
    """What stands for each job or checkpoint that the spec names, by field."""
    return {
        param: _as_parent(tx, storage, _find_model(tx, user, named, param))
        for param, named in model_ids(spec).items()
    }


def evaluates(job: Job) -> bool:
    algorithm = job.spec.get("algorithm")
    return (algorithm.get("name") if isinstance(algorithm, dict) else algorithm) == "evaluate"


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
    # Its checkpoint has the weights unrounded, and the adapter whether exported or not.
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
