"""Measures what uses the disk, from the files themselves."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import constants
from sqlalchemy import Row, select

from core.disk.needs import repositories_in
from core.disk.results import CachedRepository, DiskUsage, JobDiskUsage, UserDiskUsage
from core.disk.sizes import SizeCounter
from core.models.hub_records import Repository
from core.spec.inputs import ROLES
from core.store.database import Database
from core.store.storage import Storage
from core.store.tables import File, Job, PlanRequest, User

# The parts of a plan that pin models. Whole plans, with their previews, would be slow to read.
_FIELDS_WITH_MODELS = sorted(
    {"start", "evaluation", *(role.frozen.plan_field for role in ROLES if role.frozen)}
)


def measure(database: Database, storage: Storage, only: User | None, most_jobs: int) -> DiskUsage:
    """Returns what one user stores, or with None the whole service.

    A file with several hard links counts for the oldest job that has it.
    """
    is_theirs = [User.id == only.id] if only else []
    columns = (Job.id, Job.name, Job.status, User.name.label("owner"), PlanRequest.spec)
    pins = (PlanRequest.result[field].label(field) for field in _FIELDS_WITH_MODELS)
    of_jobs = select(*columns, *pins).select_from(Job)
    uploads = defaultdict(list)
    with database.read() as tx:
        users = tx.scalars(select(User).where(*is_theirs)).all()
        of_jobs = of_jobs.join(Job.owner).join(Job.plan).where(*is_theirs)
        rows = tx.execute(of_jobs.order_by(Job.number)).all()
        for file_id, owner_id in tx.execute(select(File.id, User.id).join(User).where(*is_theirs)):
            uploads[owner_id].append(storage.file(file_id))

    sizes = SizeCounter()
    jobs = [_of_job(row, storage.job(row.id), sizes) for row in rows]
    by_user = []
    for user in users:
        parts = {
            "files_bytes": sizes.new_bytes(*uploads[user.id]),
            "jobs_bytes": sum(job.bytes for job in jobs if job.owner == user.name),
            "plans_bytes": sizes.new_bytes(storage.kept_plans(user.id)),
        }
        by_user.append(UserDiskUsage(name=user.name, bytes=sum(parts.values()), **parts))
    cache = _of_cache(storage, rows, sizes, is_whole=only is None)
    cache_bytes = sum(repository.bytes for repository in cache)
    cache_bytes += 0 if only else sizes.new_bytes(Path(constants.HF_HUB_CACHE))
    other_bytes = 0 if only else sizes.new_bytes(storage.home)
    return DiskUsage(
        bytes=sum(user.bytes for user in by_user) + cache_bytes + other_bytes,
        free_bytes=storage.free_bytes(),
        users=sorted(by_user, key=lambda user: (-user.bytes, user.name)),
        jobs=sorted(jobs, key=lambda job: -job.bytes)[:most_jobs],
        job_count=len(jobs),
        cache=sorted(cache, key=lambda repository: -repository.bytes),
        cache_bytes=cache_bytes,
        other_bytes=other_bytes,
    )


def _of_job(job: Row, folder: Path, sizes: SizeCounter) -> JobDiskUsage:
    parts = {
        "artifacts_bytes": sizes.new_bytes(folder / "artifacts"),
        "checkpoints_bytes": sizes.new_bytes(*_checkpoint_folders(folder)),
        "other_bytes": sizes.new_bytes(folder),
    }
    total = sum(parts.values())
    return JobDiskUsage(
        id=job.id, name=job.name, owner=job.owner, status=job.status, bytes=total, **parts
    )


def _checkpoint_folders(job_folder: Path) -> list[Path]:
    try:
        return list(job_folder.glob("attempt-*/checkpoint-*"))
    except FileNotFoundError:  # the job has just been deleted
        return []


def _of_cache(
    storage: Storage, jobs: Sequence[Row], sizes: SizeCounter, *, is_whole: bool
) -> list[CachedRepository]:
    users = defaultdict(set)
    for job in jobs:
        # A job that was refused a repository has no plan, and must not show that it is cached.
        pins = [getattr(job, field) for field in _FIELDS_WITH_MODELS]
        for kind, name, _ in repositories_in(job.spec, pins) if job.start else ():
            users[kind, name].add(job.owner)
    found = []
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("*--*")):
        repository = Repository.of_folder(storage.hub_records, folder.name)
        if repository is None or not (is_whole or users[repository.type, repository.name]):
            continue
        uses = map(repository.last_use, repository.cached_revisions() if is_whole else ())
        found.append(
            CachedRepository(
                name=repository.name,
                type=repository.type,
                # Its files may be links into a store that several repositories share.
                bytes=sizes.new_bytes(folder, follow_links=True),
                users=sorted(users[repository.type, repository.name]),
                last_used_at=max(map(int, filter(None, uses)), default=None),
            )
        )
    return found
