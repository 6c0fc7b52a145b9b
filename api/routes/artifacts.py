"""What a job made: checkpoints and exports."""

import hashlib
from pathlib import Path as Folder
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import FileResponse, StreamingResponse
from sqlalchemy import select

from api.http import downloads
from api.http.dependencies import Caller, JobId, NamedJob, TheService
from api.http.job_names import JobName
from api.http.paging import After, LongLimit, page, position
from api.schemas.jobs import (
    ArtifactFile,
    ArtifactView,
    CheckpointChange,
    CheckpointView,
    Deleted,
    Page,
)
from core.errors import TuneryError
from core.folders import MANIFEST
from core.protocol import predictions
from core.protocol.tasks import Manifest
from core.service import Service
from core.spec.plan import ModelSource
from core.store import checkpoints
from core.store.accounts import find, find_own
from core.store.database import Transaction
from core.store.tables import Artifact, Checkpoint, Job, User

router = APIRouter(prefix="/jobs/{job_id}", tags=["Artifacts"])
Name = Annotated[str, Path(description="`adapter`, `merged`, `predictions` or `checkpoint-N`.")]
CheckpointId = Annotated[str, Path(description="The checkpoint's id.")]


@router.get("/checkpoints")
def list_checkpoints(
    job_id: JobId, service: TheService, user: Caller, after: After = None, limit: LongLimit = 100
) -> Page[CheckpointView]:
    """List the checkpoints that are kept, in step order."""
    of_job = Checkpoint.job_id == job_id
    with service.database.read() as tx:
        job = find(tx, user, Job, job_id)
        step = position(tx, Checkpoint.step, of_job, Checkpoint.id == after) if after else 0
        query = select(Checkpoint).where(of_job, Checkpoint.step > step).order_by(Checkpoint.step)
        return page(tx, query, limit, lambda row: _checkpoint_view(service, job, row))


@router.patch("/checkpoints/{checkpoint_id}")
def tag_checkpoint(
    job_id: JobId,
    checkpoint_id: CheckpointId,
    change: CheckpointChange,
    service: TheService,
    user: Caller,
) -> CheckpointView:
    """Tag a checkpoint, so that neither `training.keep_checkpoints` nor expiry removes it."""
    with service.database.write() as tx:
        job = find_own(tx, user, Job, job_id)
        checkpoint = _checkpoint(tx, job, checkpoint_id)
        checkpoints.tag(tx, job, checkpoint, change.tag)
    return _checkpoint_view(service, job, checkpoint)


@router.delete("/checkpoints/{checkpoint_id}")
def delete_checkpoint(
    job_id: JobId, checkpoint_id: CheckpointId, service: TheService, user: Caller
) -> Deleted:
    """Delete a checkpoint of a job that has ended. Refused while an alias or a job needs it."""
    with service.database.write() as tx:
        job = find_own(tx, user, Job, job_id)
        checkpoints.delete(tx, service.storage, job, _checkpoint(tx, job, checkpoint_id))
    return Deleted(id=checkpoint_id, object="checkpoint")


def _checkpoint(tx: Transaction, job: Job, checkpoint_id: str) -> Checkpoint:
    kept = {row.id: row for row in checkpoints.newest_first(tx, job.id)}
    if checkpoint_id not in kept:
        raise _missing("checkpoint", checkpoint_id, list(kept))
    return kept[checkpoint_id]


@router.get("/artifacts")
def list_artifacts(
    named: NamedJob,
    service: TheService,
    user: Caller,
    after: Annotated[str | None, Query(description="The last name of the page before.")] = None,
    limit: LongLimit = 100,
) -> Page[ArtifactView]:
    """List the exports, which appear when the job succeeds, and then the checkpoints. The alias
    of a checkpoint has only that one."""
    artifacts = _artifacts(service, user, named.job_id)
    artifacts = {name: each for name, each in artifacts.items() if _is_of(named, name)}
    if after is not None and after not in artifacts:
        raise _missing("artifact", after, list(artifacts))
    rest = list(artifacts.values())[list(artifacts).index(after) + 1 if after else 0 :]
    return Page(data=rest[:limit], has_more=len(rest) > limit)


@router.get(
    "/artifacts/{name}",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/x-tar": {}}}},
)
def download_artifact(
    named: NamedJob, name: Name, request: Request, service: TheService, user: Caller
) -> StreamingResponse:
    """Download an artifact as a tar that unpacks into one folder of this name. `Range` works."""
    artifact = _named_artifact(service, user, named, name)
    sizes = {file.name: file.bytes for file in artifact.files}
    parts = downloads.tar_parts(Folder(artifact.path), name, sizes, artifact.created_at)
    headers = {
        "ETag": f'"{hashlib.sha256(artifact.model_dump_json().encode()).hexdigest()}"',
        "Content-Disposition": f'attachment; filename="{named.job_id}-{name}.tar"',
    }
    return downloads.stream(parts, request.headers, "application/x-tar", headers)


@router.get("/artifacts/{name}/{file:path}", response_class=FileResponse)
def download_artifact_file(
    named: NamedJob,
    name: Name,
    file: Annotated[str, Path(description="A name from the artifact's `files`.")],
    service: TheService,
    user: Caller,
) -> FileResponse:
    """Download one file of an artifact. `Range` works."""
    artifact = _named_artifact(service, user, named, name)
    names = [entry.name for entry in artifact.files]
    if file not in names:
        raise _missing("file", file, names)
    path = Folder(artifact.path) / file
    return FileResponse(path, media_type="application/octet-stream", filename=path.name)


def _is_of(named: JobName, artifact: str) -> bool:
    """Returns whether an artifact holds the weights that a job's id or an alias names."""
    return named.step is None or artifact == f"checkpoint-{named.step}"


def _named_artifact(service: Service, user: User, named: JobName, name: str) -> ArtifactView:
    if not _is_of(named, name):
        named.refuse_checkpoint(f"'{name[:100]}'", f"Ask for checkpoint-{named.step}")
    return whole_artifact(service, user, named.job_id, name)


def _artifacts(service: Service, user: User, job_id: str) -> dict[str, ArtifactView]:
    with service.database.read() as tx:
        find(tx, user, Job, job_id)
        exports = select(Artifact).where(Artifact.job_id == job_id).order_by(Artifact.name)
        rows: list[Artifact | Checkpoint] = [*tx.scalars(exports)]
        rows += reversed(checkpoints.newest_first(tx, job_id))
    return {row.name: _artifact_view(service, row) for row in rows}


def whole_artifact(service: Service, user: User, job_id: str, name: str) -> ArtifactView:
    """Returns an artifact. Raises if a file is missing or has changed size, before any is sent."""
    artifacts = _artifacts(service, user, job_id)
    if name not in artifacts:
        raise _missing("artifact", name, list(artifacts))
    _check_may_have_weights(service, user, job_id, artifacts[name])
    for file in artifacts[name].files:
        path = Folder(artifacts[name].path) / file.name
        if not path.is_file() or path.stat().st_size != file.bytes:
            message = f"{path} was changed or removed outside Tunery. Restore it from a backup."
            raise TuneryError(message, code="conflict")
    return artifacts[name]


def _check_may_have_weights(
    service: Service, user: User, job_id: str, artifact: ArtifactView
) -> None:
    """Refuses a teammate the whole weights of a shared job, unless they may use its base model."""
    is_adapter = any(file.name == "adapter_config.json" for file in artifact.files)
    if user.is_admin or is_adapter or artifact.name == predictions.ARTIFACT:
        return
    with service.database.read() as tx:
        job = find(tx, user, Job, job_id)
        if job.owner_id == user.id or not job.plan.result:
            return
        start, hub_user = job.plan.result["start"], service.hub_user(tx, user.id)
    named = [
        ModelSource(**start[part]) for part in ("base", "adapter", "origin") if start.get(part)
    ]
    from core.models.hub_access import check_sources  # the hub's library is slow to import

    try:
        check_sources(*named, user=hub_user)
    except TuneryError as error:
        message = f"This artifact holds the weights of the job's base model. {error.message}"
        raise TuneryError(message, code="forbidden") from error


def _missing(kind: str, name: str, known: list[str]) -> TuneryError:
    has = ", ".join(known[:50]) or "none yet"
    return TuneryError(f"There is no {kind} '{name[:100]}'. There are: {has}.", code="not_found")


def _artifact_view(service: Service, row: Artifact | Checkpoint) -> ArtifactView:
    manifest = Manifest.model_validate(row.manifest)
    written = manifest.model_dump_json(indent=1).encode()  # as `seal` wrote it
    own = Manifest.File(bytes=len(written), sha256=hashlib.sha256(written).hexdigest())
    files = manifest.files | {MANIFEST: own}
    return ArtifactView(
        name=row.name,
        path=str(service.storage.home / row.path),
        bytes=manifest.total_bytes,  # the stored size, which leaves out the manifest
        files=[ArtifactFile(name=name, **dict(file)) for name, file in files.items()],
        created_at=int(row.created_at),
    )


def _checkpoint_view(service: Service, job: Job, row: Checkpoint) -> CheckpointView:
    shared = _artifact_view(service, row).model_dump(exclude={"object", "files"})
    is_best = row.step == job.progress.get("best_step")
    return CheckpointView(id=row.id, step=row.step, tag=row.tag, is_best=is_best, **shared)
