"""The queue."""

from fastapi import APIRouter

from api.http.dependencies import Caller, TheQueue
from api.http.paging import After, LongLimit
from api.schemas.jobs import Page
from api.schemas.team import QueueEntry
from api.views.queue import DEFAULT_ENTRIES

router = APIRouter(tags=["Team"])


@router.get("/queue")
def list_queue(
    queue_view: TheQueue, user: Caller, after: After = None, limit: LongLimit = DEFAULT_ENTRIES
) -> Page[QueueEntry]:
    """List everyone's unfinished jobs, without their specs or data: first the running jobs, then
    the queued jobs in order, and then the rest."""
    return queue_view.page(user, after, limit)
