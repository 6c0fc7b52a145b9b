"""Removes old checkpoints, leftover files and unused models, or says what it would remove."""

import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import CachedRevisionInfo, HFCacheInfo, constants, scan_cache_dir
from sqlalchemy import exists, select

from core.disk import needs
from core.disk.results import KeptItems, PrunedItem, PruneKind, PruneResult
from core.disk.sizes import SizeCounter
from core.folders import remove
from core.models.hub_records import Repository
from core.store import checkpoints, states, usage
from core.store.database import Database, Transaction
from core.store.storage import Storage
from core.store.tables import Checkpoint, File, Job

DAY_SECONDS = 24 * 3600
# A file that has no row yet may be one that is being written.
SETTLED_SECONDS = 3600
# With an older or a wrong database, the orphans are users' only copies of their models and data.
DEFAULT_KINDS: tuple[PruneKind, ...] = ("checkpoints", "leftovers", "cache")
_ORPHANS_NOT_ASKED_FOR = (
    "The database does not have this job or upload. If it is the right database, see them with "
    "`tunery prune --only orphans --dry-run`."
)


@dataclass(frozen=True)
class Selection:
    """What may be removed."""

    kinds: Collection[PruneKind]
    older_than_days: float
    owner_id: str | None  # None for all users, and for what belongs to none
    ids: Collection[str] | None = None  # if given, only these


def prune(
    database: Database, storage: Storage, selection: Selection, *, dry_run: bool
) -> PruneResult:
    """Frees space. A dry run takes the same decisions, and changes nothing."""
    run = _Pruning(database, storage, selection, dry_run)
    # Checkpoints come first, since their removal can leave a base model unneeded.
    if "checkpoints" in selection.kinds:
        run.prune_checkpoints()
    if "leftovers" in selection.kinds:
        run.prune_leftovers()
    if {"leftovers", "orphans"} & {*selection.kinds} and selection.owner_id is None:
        run.prune_orphans()
    if "cache" in selection.kinds and selection.owner_id is None:
        run.prune_cache()
    return PruneResult(
        dry_run=dry_run,
        bytes=sum(item.bytes for item in run.removed),
        removed=sorted(run.removed, key=lambda item: -item.bytes),
        kept=sorted(run.kept.values(), key=lambda items: -items.bytes),
        warnings=run.warnings,
    )


class _Pruning:
    def __init__(
        self, database: Database, storage: Storage, selection: Selection, dry_run: bool
    ) -> None:
        self.removed: list[PrunedItem] = []
        self.kept: dict[tuple[PruneKind, str], KeptItems] = {}
        self.warnings: list[str] = []
        self._database, self._storage = database, storage
        self._selection, self._dry_run = selection, dry_run
        self._sizes = SizeCounter()
        self._cutoff = time.time() - selection.older_than_days * DAY_SECONDS
        self._too_recent = (
            f"It is younger than the age limit (days: {selection.older_than_days:g})."
        )
        self._is_theirs = [Job.owner_id == selection.owner_id] if selection.owner_id else []

    def _decide(self, item: PrunedItem, reason_to_keep: str | None) -> bool:
        """Records what becomes of an item, and returns whether to remove it now."""
        if self._selection.ids is not None and item.id not in self._selection.ids:
            reason_to_keep = reason_to_keep or "It was not selected."
        if reason_to_keep is None:
            self.removed.append(item)
            return not self._dry_run
        nothing = KeptItems(kind=item.kind, reason=reason_to_keep, count=0, bytes=0)
        kept = self.kept.setdefault((item.kind, reason_to_keep), nothing)
        kept.count, kept.bytes = kept.count + 1, kept.bytes + item.bytes
        return False

    def _if_recent(self, moment: float) -> str | None:
        return self._too_recent if moment > self._cutoff else None

    def _size(self, path: Path, reason_to_keep: str | None) -> int:
        return SizeCounter().new_bytes(path) if reason_to_keep else self._sizes.freed_bytes(path)

    def prune_checkpoints(self) -> None:
        has_some = exists().where(Checkpoint.job_id == Job.id)
        with self._database.read() as tx:
            job_ids = tx.scalars(select(Job.id).where(has_some, *self._is_theirs)).all()
        for job_id in job_ids:  # The write lock is held for one job at a time.
            with self._database.read() if self._dry_run else self._database.write() as tx:
                if job := tx.scalar(select(Job).where(Job.id == job_id)):
                    self._prune_checkpoints_of(tx, job)

    def _prune_checkpoints_of(self, tx: Transaction, job: Job) -> None:
        reasons = needs.why_checkpoints_stay(tx, job, needs.models_in_chat(tx, self._storage))
        doomed = []
        for checkpoint in checkpoints.newest_first(tx, job.id):
            reason = reasons.get(checkpoint.id) or self._if_recent(job.finished_at or tx.now)
            item = PrunedItem(
                id=checkpoint.id,
                kind="checkpoints",
                description=f"step {checkpoint.step} of {job.id} ({job.owner.name})",
                bytes=self._size(self._storage.home / checkpoint.path, reason),
            )
            if self._decide(item, reason):
                self._storage.discard(tx, self._storage.home / checkpoint.path)
                doomed.append(checkpoint)
        for checkpoint in doomed:
            checkpoints.drop(tx, self._storage, checkpoint)
            usage.recount_bytes(tx, job)
            message = f"The checkpoint at step {checkpoint.step} was pruned, to free the disk."
            states.add_event(tx, job, "checkpoint_pruned", message, step=checkpoint.step)

    def prune_leftovers(self) -> None:
        for path in list(self._leftovers()):
            self._prune_path(path, "leftovers", "unfinished work of a job that has ended")

    def _leftovers(self) -> Iterator[Path]:
        """Yields what killed processes have left behind. A retry uses none of it."""
        storage = self._storage
        with self._database.read() as tx:
            jobs = tx.execute(select(Job.id, Job.status).where(*self._is_theirs)).all()
            saved = {storage.home / path for path in tx.scalars(select(Checkpoint.path))}
        for job_id, status in jobs:
            patterns = ["attempt-*/*"] if status in states.ENDED else []
            patterns += ["plan-*"] if status == "succeeded" else []
            for pattern in patterns:
                yield from (path for path in storage.job(job_id).glob(pattern) if path not in saved)

    def prune_orphans(self) -> None:
        """Removes the jobs' folders and uploads that have no row, if that kind was asked for."""
        paths = [*self._storage.jobs.glob("job-*"), *self._storage.files.glob("file-*")]
        with self._database.read() as tx:
            known = {*tx.scalars(select(Job.id)), *tx.scalars(select(File.id))}
        reason = None if "orphans" in self._selection.kinds else _ORPHANS_NOT_ASKED_FOR
        description = "a job or upload that the database does not have"
        for path in paths:
            if path.name not in known:
                self._prune_path(path, "orphans", description, reason)

    def _prune_path(
        self, path: Path, kind: PruneKind, description: str, reason_to_keep: str | None = None
    ) -> None:
        with suppress(FileNotFoundError):  # its job has just been deleted
            changed_at = path.stat().st_mtime
            reason = reason_to_keep or self._if_recent(changed_at)
            if not reason and time.time() - changed_at < SETTLED_SECONDS:
                reason = "It was changed in the last hour."
            name, size = self._storage.relative(path), self._size(path, reason)
            item = PrunedItem(id=name, kind=kind, description=description, bytes=size)
            if self._decide(item, reason):
                remove(path)
                self._confirm_removal(item, path)

    def prune_cache(self) -> None:
        if not Path(constants.HF_HUB_CACHE).is_dir():
            return
        try:
            cache = scan_cache_dir(constants.HF_HUB_CACHE)
        except OSError as error:
            self.warnings.append(f"The model cache was not pruned, as it cannot be read: {error}")
            return
        self.warnings += [f"A part of the model cache was skipped: {w}" for w in cache.warnings]
        with self._database.read() as tx:
            gone = {item.id for item in self.removed}
            needed = needs.needed_revisions(tx, self._storage, gone)
        for found in sorted(cache.repos, key=lambda found: found.repo_path):
            if repository := Repository.of_folder(self._storage.hub_records, found.repo_path.name):
                # Another repository, such as a fork, may have the same commits.
                self._prune_repository(replace(cache, repos=frozenset([found])), repository, needed)

    def _prune_repository(
        self, cache: HFCacheInfo, repository: Repository, needed: dict[needs.Revision, str]
    ) -> None:
        [found] = cache.repos
        chosen: list[str] = []
        doomed, freed = [], 0
        for revision in sorted(found.revisions, key=lambda revision: revision.commit_hash):
            commit = revision.commit_hash
            reason = self._why_revision_stays(repository, revision, needed)
            size = revision.size_on_disk
            if reason is None:  # Revisions share files, which only the last of them frees.
                size = cache.delete_revisions(*chosen, commit).expected_freed_size - freed
            item = PrunedItem(
                id=f"{repository.cached.name}@{commit}",
                kind="cache",
                description=f"the {repository.type} {repository.name} at {commit[:7]}",
                bytes=size,
            )
            if self._decide(item, reason):
                doomed.append((item, revision))
            if item in self.removed:
                chosen, freed = [*chosen, commit], freed + size
        if doomed:
            cache.delete_revisions(*chosen).execute()
        for item, revision in doomed:
            if self._confirm_removal(item, revision.snapshot_path):
                repository.forget_download(revision.commit_hash)

    def _why_revision_stays(
        self,
        repository: Repository,
        revision: CachedRevisionInfo,
        needed: dict[needs.Revision, str],
    ) -> str | None:
        commit = revision.commit_hash
        used_at = repository.last_use(commit)
        if used_at is None:
            return "Tunery has no record of downloading it, and another program may need it."
        for pinned in (commit, None):
            if reason := needed.get((repository.type, repository.name, pinned)):
                return reason
        # The files' access times show that another program has read them.
        read_at = max((file.blob_last_accessed for file in revision.files), default=0)
        return self._if_recent(max(used_at, read_at))

    def _confirm_removal(self, item: PrunedItem, path: Path) -> bool:
        """Returns whether the path is gone. If it is not, the item becomes a warning."""
        if not path.exists():
            return True
        self.removed.remove(item)
        self.warnings.append(f"{item.id} could not be removed. Check its files' permissions.")
        return False
