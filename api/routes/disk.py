"""What uses the disk, and freeing it."""

from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import ConfigDict, Field

from api.http.dependencies import Caller, TheService
from core.disk.results import DiskUsage, PruneKind, PruneResult
from core.errors import TuneryError
from core.service import Service
from core.spec.base import Section
from core.store import people
from core.store.tables import User

router = APIRouter(prefix="/disk", tags=["Disk"])


class PruneRequest(Section):
    """What to remove."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"dry_run": True}]})

    dry_run: bool
    """If true, nothing is removed. It is required, so that nothing is removed by an oversight."""
    older_than_days: float = Field(7, ge=0, le=100_000)
    """Keep the checkpoints of jobs that ended, and files and models that were used, since then."""
    kinds: list[PruneKind] | None = Field(None, min_length=1)
    """Only these kinds. By default all but `orphans`, which are the jobs' folders and uploads that
    the database does not have. Only an admin prunes those and the `cache`."""
    user: str | None = None
    """Only what belongs to this user, by name or id. The cache belongs to no user."""
    ids: list[str] | None = None
    """Only these items of an earlier dry run."""


@router.get("")
def get_disk_usage(
    service: TheService,
    caller: Caller,
    user: Annotated[str | None, Query(description="Only this user's, by name or id.")] = None,
    limit: Annotated[int, Query(ge=0, le=10_000, description="How many jobs to list.")] = 100,
) -> DiskUsage:
    """Measure what uses the disk: by user, by job, and in the model cache. An admin sees
    everything; others see their own. A file with several hard links counts once."""
    from core.disk.usage import measure  # the hub's library is slow to import

    return measure(service.database, service.storage, _owner(service, caller, user), limit)


@router.post("/prune")
def prune_disk(asked: PruneRequest, service: TheService, caller: Caller) -> PruneResult:
    """Remove old checkpoints, leftover files, and unused models that Tunery downloaded. Exports and
    uploads stay, as does whatever a job, an alias or chat needs. An admin prunes for everyone."""
    from core.disk.prune import DEFAULT_KINDS, Selection, prune

    owner = _owner(service, caller, asked.user)
    if owner and {"cache", "orphans"} & {*(asked.kinds or ())}:
        message = "The cache and orphans are no user's. Only an admin prunes them, without `user`."
        code = "invalid_value" if caller.is_admin else "forbidden"
        raise TuneryError(message, code=code, param="kinds")
    selection = Selection(
        kinds=asked.kinds or DEFAULT_KINDS,
        older_than_days=asked.older_than_days,
        owner_id=owner.id if owner else None,
        ids=None if asked.ids is None else set(asked.ids),
    )
    return prune(service.database, service.storage, selection, dry_run=asked.dry_run)


def _owner(service: Service, caller: User, named: str | None) -> User | None:
    """Returns the user whose files a request is about, or None for the whole service."""
    if named is None:
        return None if caller.is_admin else caller
    with service.database.read() as tx:
        return people.find_user(tx, caller, named, "user")
