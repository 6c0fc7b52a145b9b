"""Data files."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import FileResponse
from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from api.dependencies import Caller, TheService
from api.paging import After, Limit, newest_first, page
from api.schemas import Deleted, FileView, Page
from api.uploads import Upload, label, receive_upload
from core.errors import explain
from core.folders import flush, publish, remove
from core.service import Service
from core.store import jobs
from core.store.accounts import find, visible_to
from core.store.tables import File, User, new_id

router = APIRouter(prefix="/files", tags=["Files"])
FileId = Annotated[str, Path(description="The file's id.")]
_FORM = {
    "type": "object",
    "required": ["file"],
    "properties": {
        "file": {"type": "string", "format": "binary", "description": "The data."},
        "purpose": {"type": "string", "default": "fine-tune", "description": "A label."},
    },
}


@router.post(
    "",
    openapi_extra={
        "requestBody": {"required": True, "content": {"multipart/form-data": {"schema": _FORM}}}
    },
)
async def upload_file(request: Request, service: TheService, user: Caller) -> FileView:
    """Store JSONL, JSON, CSV, TSV, Parquet, xlsx or plain text, gzipped or not. A plan reads it."""
    file_id = new_id("file")
    staged = service.storage.file(file_id).with_suffix(".partial")
    try:
        upload = await receive_upload(request, staged, service.settings.max_upload_bytes)
        await run_in_threadpool(flush, staged)
        publish(staged, service.storage.file(file_id))
        return await run_in_threadpool(_register, service, user, file_id, upload)
    except OSError as error:
        raise explain(error) from error
    finally:
        remove(staged)


def _register(service: Service, user: User, file_id: str, upload: Upload) -> FileView:
    with service.database.write() as tx:
        file = File(
            id=file_id,
            owner=tx.merge(user),
            filename=upload.filename,
            purpose=label(upload.purpose) or "fine-tune",
            bytes=upload.size,
            sha256=upload.digest.hexdigest(),
            created_at=tx.now,
        )
        tx.add(file)
    return _view(file)


@router.get("")
def list_files(
    service: TheService,
    user: Caller,
    after: After = None,
    limit: Limit = 20,
    purpose: Annotated[str | None, Query(description="Only files with this label.")] = None,
) -> Page[FileView]:
    """Newest first."""
    query = select(File).where(visible_to(user, File))
    if purpose is not None:
        query = query.where(File.purpose == purpose)
    with service.database.read() as tx:
        return page(tx, newest_first(tx, query, File, after), limit, _view)


@router.get("/{file_id}")
def get_file(file_id: FileId, service: TheService, user: Caller) -> FileView:
    """One file's record."""
    with service.database.read() as tx:
        return _view(find(tx, user, File, file_id))


@router.get("/{file_id}/content", response_class=FileResponse)
def download_file(file_id: FileId, service: TheService, user: Caller) -> FileResponse:
    """The bytes as they were uploaded. `Range` works."""
    with service.database.read() as tx:
        file = find(tx, user, File, file_id)
    path = service.storage.file(file.id)
    return FileResponse(
        path, media_type="application/octet-stream", filename=file.filename or file.id
    )


@router.delete("/{file_id}")
def delete_file(file_id: FileId, service: TheService, user: Caller) -> Deleted:
    """Jobs that are already planned keep their own copy of the tokens, and go on."""
    with service.database.write() as tx:
        jobs.delete_file(tx, service.storage, find(tx, user, File, file_id))
    return Deleted(id=file_id, object="file")


def _view(file: File) -> FileView:
    return FileView(
        id=file.id,
        filename=file.filename,
        purpose=file.purpose,
        bytes=file.bytes,
        sha256=file.sha256,
        owner=file.owner.name,
        created_at=int(file.created_at),
    )
