"""Downloads the files that a tracker keeps on the box."""

from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from api.http import downloads
from api.http.dependencies import Caller, JobId, TheService
from core.errors import TuneryError
from core.fixes import propose
from core.protocol.trackers import EVENT_FILE, Position
from core.store.accounts import find
from core.store.tables import Feed, Job

router = APIRouter(prefix="/jobs/{job_id}", tags=["Artifacts"])


@router.get(
    "/tensorboard",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/x-tar": {}}}},
)
def download_tensorboard(
    job_id: JobId, request: Request, service: TheService, user: Caller
) -> StreamingResponse:
    """Download the job's TensorBoard events so far, as a tar of one folder named by its id."""
    with service.database.read() as tx:
        job, feed = find(tx, user, Job, job_id), tx.get(Feed, (job_id, "tensorboard"))
    folder = service.storage.tracker(job_id, "tensorboard")
    size = Position.model_validate(feed.position).file_bytes if feed else 0
    if not (size and (folder / EVENT_FILE).is_file()):
        raise TuneryError(
            (
                "A job has TensorBoard events once it runs with "
                + propose("trackers", ["tensorboard"])
                + ". This one has none."
            ),
            code="not_found",
        )
    size = min(size, (folder / EVENT_FILE).stat().st_size)
    parts = downloads.tar_parts(folder, job_id, {EVENT_FILE: size}, int(job.created_at))
    headers = {
        "ETag": f'"{size}"',
        "Content-Disposition": f'attachment; filename="{job_id}-tensorboard.tar"',
    }
    return downloads.stream(parts, request.headers, "application/x-tar", headers)
