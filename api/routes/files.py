"""Data files."""

import time
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import FileResponse, Response
from sqlalchemy import select
from starlette.concurrency import run_in_threadpool

from api.http import downloads
from api.http.authentication import MULTIPART_OVERHEAD
from api.http.dependencies import Caller, TheService
from api.http.paging import After, LongLimit, newest_first
from api.http.uploads import Upload, label, receive_upload
from api.openai import results
from api.schemas.files import DeletedFile, FileUsage
from api.schemas.jobs import FileChange, FileView, Page
from core.errors import TuneryError, explain
from core.folders import flush, publish, remove
from core.service import Service
from core.store import deleting, jobs, usage
from core.store.accounts import find, find_own
from core.store.tables import File, User, new_id

router = APIRouter(prefix="/files", tags=["Files"])
FileId = Annotated[str, Path(description="The file's id.")]
_CHECK_EVERY_BYTES = 8 * 2**20
_ABANDONED_SECONDS = 600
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
    """Upload JSONL, JSON, CSV, TSV, Parquet, xlsx or text, gzipped or not. A plan checks its
    rows."""
    file_id = new_id("file")
    staged = service.storage.file(file_id).with_suffix(f".{user.id}.partial")
    stated = int(request.headers.get("content-length", 0))
    allow = partial(_check_storage_limit, service, user, staged.name)
    await run_in_threadpool(allow, max(stated - MULTIPART_OVERHEAD, 1))
    try:
        upload = await receive_upload(request, staged, service.settings.max_upload_bytes, allow)
        await run_in_threadpool(flush, staged)
        publish(staged, service.storage.file(file_id))
        return await run_in_threadpool(_register, service, user, file_id, upload)
    except (OSError, TuneryError) as error:
        remove(service.storage.file(file_id))
        raise explain(error) from None
    finally:
        remove(staged)


def _check_storage_limit(service: Service, user: User, own_name: str, size: int) -> int:
    """Raises if an upload exceeds the user's storage limit. Returns the size to check again at."""
    with service.database.read() as tx:
        left = usage.bytes_left(tx, user)
        if left is None:
            return service.settings.max_upload_bytes
        others = 0
        for path in service.storage.files.glob(f"*.{user.id}.partial"):
            with suppress(FileNotFoundError):
                stat = path.stat()
                if path.name != own_name and time.time() - stat.st_mtime < _ABANDONED_SECONDS:
                    others += stat.st_size
        what = "The file, with the other uploads under way," if others else "The file"
        usage.check_can_store(tx, user, size + others, what)
    return min(left - others, size + _CHECK_EVERY_BYTES)


def _register(service: Service, user: User, file_id: str, upload: Upload) -> FileView:
    with service.database.write() as tx:
        usage.check_can_store(tx, user, upload.size, "The file")
        file = File(
            id=file_id,
            owner=tx.get_one(User, user.id),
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
    limit: LongLimit = 10_000,
    purpose: Annotated[str | None, Query(description="Only files with this label.")] = None,
    sha256: Annotated[
        str | None, Query(pattern="^[0-9a-f]{64}$", description="Only uploads with this content.")
    ] = None,
    order: Annotated[Literal["asc", "desc"], Query(description="`asc` is oldest first.")] = "desc",
) -> Page[FileView]:
    """List the caller's own and the team's shared files, newest first. With the purpose
    `fine-tune-results`, jobs' result files follow any uploads, up to 100 a page."""
    query = select(File)
    if purpose is not None:
        query = query.where(File.purpose == purpose)
    if sha256 is not None:
        query = query.where(File.sha256 == sha256)
    with_results, is_reversed = purpose == results.PURPOSE and sha256 is None, order == "asc"
    with service.database.read() as tx:
        if with_results and after and results.is_id(after):
            return results.page(tx, user, after, limit, is_reversed=is_reversed)
        rows, has_more = newest_first(
            tx, user, File, [query], after, limit, is_reversed=is_reversed
        )
        uploads = [_view(row) for row in rows]
        if has_more or not with_results:
            return Page(data=uploads, has_more=has_more)
        rest = results.page(tx, user, None, limit - len(rows), is_reversed=is_reversed)
    return Page(data=uploads + rest.data, has_more=rest.has_more)


@router.get("/{file_id}")
def get_file(file_id: FileId, service: TheService, user: Caller) -> FileView:
    """Get one file's details."""
    with service.database.read() as tx:
        if job := results.job_of(tx, user, file_id):
            return results.view(tx, job)
        return _view(find(tx, user, File, file_id))


@router.get("/{file_id}/content", response_class=FileResponse)
def download_file(
    file_id: FileId,
    request: Request,
    service: TheService,
    user: Caller,
    plain: Annotated[bool, Query(description="Send a result file as CSV, not in base64.")] = False,
) -> Response:
    """Download the bytes as they were uploaded, or a job's result file. `Range` works."""
    with service.database.read() as tx:
        if job := results.job_of(tx, user, file_id):
            sent = results.content(tx, job, is_plain=plain)
            return downloads.stream([sent], request.headers, "application/octet-stream", {})
        file = find(tx, user, File, file_id)
    path = service.storage.file(file.id)
    return FileResponse(
        path, media_type="application/octet-stream", filename=file.filename or file.id
    )


@router.patch("/{file_id}")
def change_file(file_id: FileId, change: FileChange, service: TheService, user: Caller) -> FileView:
    """Share a file with the team, or stop sharing it."""
    with service.database.write() as tx:
        results.refuse_change(tx, user, file_id)
        file = find_own(tx, user, File, file_id)
        file.shared = change.shared
    return _view(file)


@router.get("/{file_id}/usage")
def get_file_usage(file_id: FileId, service: TheService, user: Caller) -> FileUsage:
    """Show which jobs used a file, and what they would lose if it were deleted."""
    with service.database.read() as tx:
        file = find(tx, user, File, file_id)
        return FileUsage(id=file_id, warning=deleting.file_warning(tx, user, file))


@router.delete("/{file_id}", response_model_exclude_none=True)
def delete_file(file_id: FileId, service: TheService, user: Caller) -> DeletedFile:
    """Delete a file. Jobs that are already planned have their own copy of the tokens, and go on."""
    with service.database.write() as tx:
        results.refuse_change(tx, user, file_id)
        file = find_own(tx, user, File, file_id)
        warning = deleting.file_warning(tx, user, file)
        jobs.delete_file(tx, service.storage, file)
    return DeletedFile(id=file_id, object="file", warning=warning)


def _view(file: File) -> FileView:
    return FileView(
        id=file.id,
        filename=file.filename,
        purpose=file.purpose,
        bytes=file.bytes,
        sha256=file.sha256,
        owner=file.owner.name,
        shared=file.shared,
        created_at=int(file.created_at),
    )
