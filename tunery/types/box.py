"""The service's disk, and a user's Hugging Face token. Sizes are in bytes."""

from tunery.types.base import Result


class UserDiskUsage(Result):
    name: str
    bytes: int
    files_bytes: int
    jobs_bytes: int
    plans_bytes: int


class JobDiskUsage(Result):
    id: str
    name: str | None
    owner: str
    status: str
    bytes: int
    artifacts_bytes: int
    checkpoints_bytes: int
    other_bytes: int


class CachedRepository(Result):
    name: str
    type: str
    bytes: int
    users: list[str]
    last_used_at: int | None


class DiskUsage(Result):
    bytes: int
    free_bytes: int
    users: list[UserDiskUsage]
    jobs: list[JobDiskUsage]
    job_count: int
    cache: list[CachedRepository]
    cache_bytes: int
    other_bytes: int


class PrunedItem(Result):
    id: str
    kind: str
    description: str
    bytes: int


class KeptItems(Result):
    kind: str
    reason: str
    count: int
    bytes: int


class PruneResult(Result):
    dry_run: bool
    bytes: int
    removed: list[PrunedItem]
    kept: list[KeptItems]
    warnings: list[str]


class HubToken(Result):
    user: str
    status: str
    created_at: int | None
