"""What `tunery du` and `tunery prune` report. Sizes are in bytes."""

from typing import Literal

from core.spec.base import Record
from core.store.tables import JobStatus

PruneKind = Literal["checkpoints", "leftovers", "cache", "orphans"]


class UserDiskUsage(Record):
    """What one user stores."""

    name: str
    """The user's name."""
    bytes: int
    """The sum of the next three."""
    files_bytes: int
    """Their uploads."""
    jobs_bytes: int
    """Their jobs."""
    plans_bytes: int
    """Recent plans, which are kept for an hour."""


class JobDiskUsage(Record):
    """What one job stores."""

    id: str
    """The job's id."""
    name: str | None
    """Its name."""
    owner: str
    """Its owner's name."""
    status: JobStatus
    """Its status."""
    bytes: int
    """The sum of the next three."""
    artifacts_bytes: int
    """Its exports and predictions."""
    checkpoints_bytes: int
    """Its checkpoints."""
    other_bytes: int
    """Its tokens, its log and its unfinished work."""


class CachedRepository(Record):
    """A model or a data set in the model cache."""

    name: str
    """Its hub id."""
    type: Literal["model", "dataset"]
    """What it is."""
    bytes: int
    """All its revisions."""
    users: list[str]
    """The users whose jobs name it. Only an admin sees other users here."""
    last_used_at: int | None
    """When Tunery last used it. Null unless Tunery downloaded it and the caller is an admin."""


class DiskUsage(Record):
    """What uses the disk. Only an admin sees more than their own."""

    object: Literal["disk_usage"] = "disk_usage"
    """The kind of object."""
    bytes: int
    """The users' bytes, `cache_bytes` and `other_bytes` together."""
    free_bytes: int
    """The free space on the disk of `TUNERY_HOME`."""
    users: list[UserDiskUsage]
    """The users, largest first."""
    jobs: list[JobDiskUsage]
    """The largest jobs."""
    job_count: int
    """How many jobs were measured."""
    cache: list[CachedRepository]
    """The model cache, largest first. Unless the caller is an admin, only what their jobs name."""
    cache_bytes: int
    """Those repositories and, for an admin, the rest of the cache's folder."""
    other_bytes: int
    """For an admin, the rest of `TUNERY_HOME`: the database, and files that belong to no job."""


class PrunedItem(Record):
    """Something that is removed, or would be."""

    id: str
    """A checkpoint's id, a path under `TUNERY_HOME`, or a repository with its revision."""
    kind: PruneKind
    """What it is."""
    description: str
    """What it is, in words."""
    bytes: int
    """The space that removing it frees."""


class KeptItems(Record):
    """What stays, for one reason."""

    kind: PruneKind
    """What they are."""
    reason: str
    """Why they stay."""
    count: int
    """How many they are."""
    bytes: int
    """Their size."""


class PruneResult(Record):
    """What was removed or, in a dry run, what would be."""

    object: Literal["prune_result"] = "prune_result"
    """The kind of object."""
    dry_run: bool
    """If true, nothing was removed."""
    bytes: int
    """The space that is freed."""
    removed: list[PrunedItem]
    """Each thing, largest first."""
    kept: list[KeptItems]
    """What stays, and why."""
    warnings: list[str]
    """What could not be read or removed."""
