"""Backs up the database and the files that it names as of one moment, while the service runs.

Most files are copied first, with no lock. Then, under the database's write lock, the files that
have changed since are hard-linked. That takes an instant and keeps them from being deleted. They
are copied from those links once the lock is released.
"""

import os
import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock, Timeout
from sqlalchemy import select

from core.backup import rows
from core.backup.contents import DATABASE, HOME, INDEX, Index, Summary
from core.errors import TuneryError
from core.folders import flush, remove
from core.store.database import Database, Transaction
from core.store.storage import Storage
from core.store.tables import Artifact, Checkpoint, File, Job, PlanRequest

# Maps paths under TUNERY_HOME to versions. The same path and version mean the same content.
Parts = dict[str, float | None]
Copy = Callable[[Path, Path], object]
_OTHER_PARTS = ("attempt-", "plan-", "artifacts")


def back_up(database: Database, storage: Storage, folder: Path) -> Summary:
    if folder.is_relative_to(storage.home) or (folder.exists() and any(folder.iterdir())):
        raise TuneryError(
            f"A backup needs a new or empty folder outside TUNERY_HOME, and {folder} is not one.",
            code="file_exists",
        )
    links = storage.home / "backup-links"
    try:
        with FileLock(storage.home / "backup.lock", timeout=0):
            remove(links)  # left by a backup that was killed
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o700)  # it will hold the keys, and every user's data
            try:
                return _write(database, storage, folder, links)
            except BaseException:
                for name in (INDEX, DATABASE, HOME):
                    remove(folder / name)
                raise
            finally:
                remove(links)
    except Timeout:
        raise TuneryError("Another backup is running. Wait for it.", code="conflict") from None


def _write(database: Database, storage: Storage, folder: Path, links: Path) -> Summary:
    home, copy = storage.home, folder / HOME
    with database.read() as tx:
        early = _parts(tx, storage)
    missing = {path for path in early if not _copy_part(home, copy, path, shutil.copy2)}
    with rows.snapshot(database, folder / DATABASE) as tx:
        final = _parts(tx, storage)
        late = [path for path in final if path not in early or early[path] != final[path]]
        missing -= set(late)
        missing |= {path for path in late if not _copy_part(home, links, path, os.link)}
    for path in early.keys() - final.keys():
        remove(copy / path)
    for path in late:
        _copy_part(links, copy, path, shutil.copy2)

    for written in folder.rglob("*"):
        flush(written)
    sizes = {str(p.relative_to(folder)): p.stat().st_size for p in folder.rglob("*") if p.is_file()}
    index = Index(home=home, created_at=tx.now, sizes=sizes)
    (folder / INDEX).write_text(index.model_dump_json(indent=1))
    flush(folder / INDEX)
    flush(folder)
    lost = sorted(path for path in missing & final.keys() if not _is_job_folder(path))
    return Summary(
        object="backup",
        path=folder,
        jobs=sum(map(_is_job_folder, final)),
        files=sum(path.startswith("files/") for path in final),
        bytes=sum(sizes.values()),
        warnings=[f"{home / path} was already missing, so the backup lacks it." for path in lost],
    )


def _parts(tx: Transaction, storage: Storage) -> Parts:
    """Returns the files and folders to back up, each with a version that changes with its content.

    It reads only columns that every release has, because a backup is made before an upgrade.
    """
    paths = [*storage.home.glob("*.key"), *map(storage.file, tx.scalars(select(File.id)))]
    versions: Parts = {storage.relative(storage.hub_records): tx.now}
    jobs = select(Job.id, Job.status, Job.finished_at, PlanRequest.prepared_attempt).join(Job.plan)
    for job_id, status, finished_at, prepared in tx.execute(jobs):
        versions[storage.relative(storage.job(job_id))] = finished_at or tx.now
        if status == "succeeded":
            continue
        if prepared:
            paths.append(storage.prepared(job_id, prepared))
        if storage.artifact(job_id, "base").is_dir():  # its checkpoints are adapters of this
            paths.append(storage.artifact(job_id, "base"))
    named = [*tx.scalars(select(Checkpoint.path)), *tx.scalars(select(Artifact.path))]
    return versions | dict.fromkeys([*map(storage.relative, paths), *named])


def _is_job_folder(path: str) -> bool:
    return Path(path).parent == Path("jobs")


def _copy_part(source: Path, target: Path, path: str, copy: Copy) -> bool:
    """Copies one file or folder, and returns False if any of its files was missing.

    For a job's folder it copies only the job's own files, such as its log. Attempts, plans and
    artifacts are separate parts.
    """
    if not (source / path).is_dir():
        files = [source / path]
    else:
        files = []
        for parent, folders, names in os.walk(source / path, onerror=_unless_deleted):
            if _is_job_folder(path):
                folders[:] = [name for name in folders if not name.startswith(_OTHER_PARTS)]
            files += [Path(parent, name) for name in names]
    is_whole = True
    for file in files:
        destination = target / file.relative_to(source)
        destination.parent.mkdir(parents=True, exist_ok=True)
        try:
            copy(file, destination)
        except FileNotFoundError:
            is_whole = False
    return is_whole


def _unless_deleted(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
