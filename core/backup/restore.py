"""Restores a backup into a TUNERY_HOME and a database that hold no jobs and no files."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import delete, func, select, text

from core.backup import rows
from core.backup.contents import DATABASE, HOME, INDEX, Index, Summary
from core.errors import TuneryError
from core.folders import flush
from core.store import plans, presence, states
from core.store.database import Database, Transaction
from core.store.migrate import migrate
from core.store.storage import Storage
from core.store.tables import Dependency, File, Job, OpenChat, PlanRequest, Worker


def restore(database: Database, storage: Storage, folder: Path) -> Summary:
    """Restores the backup in `folder`, and returns a summary of it.

    The rows go in last, in one transaction, so an interrupted restore can be repeated.
    """
    index = read_index(folder)
    _check_is_stopped(storage)
    migrate(database)
    with database.read() as tx:
        _check_is_unused(tx)
    for name in index.sizes.keys() - {DATABASE}:
        target = storage.home / Path(name).relative_to(HOME)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(folder / name, target)
        flush(target)
    with TemporaryDirectory(dir=storage.home) as scratch:
        saved = Database(f"sqlite:///{shutil.copyfile(folder / DATABASE, Path(scratch, DATABASE))}")
        migrate(saved)
        with database.write() as tx, saved.engine.connect() as source:
            if not database.is_sqlite:
                tx.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
            _check_is_unused(tx)
            rows.replace_rows(source, tx.connection())
            _release_running_work(tx)
            return Summary(
                object="restore",
                path=storage.home,
                jobs=_count(tx, Job),
                files=_count(tx, File),
                bytes=sum(index.sizes.values()),
                warnings=_warnings(tx, index, storage),
            )


def read_index(folder: Path) -> Index:
    """Returns a backup's index. Raises if the backup is unfinished or damaged."""
    try:
        index = Index.model_validate_json((folder / INDEX).read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise TuneryError(
            f"{folder} has no {INDEX} that this release can read. Name a folder that `tunery "
            "backup` has finished, and use the release that made it or a later one.",
            code="invalid_value",
        ) from None
    for name, size in index.sizes.items():
        path = folder / name
        if ".." in Path(name).parts or not path.is_file() or path.stat().st_size != size:
            raise TuneryError(
                f"The backup is damaged: {path} is missing or has another size. Copy the backup "
                "again, or use another.",
                code="invalid_value",
            )
    return index


def _check_is_stopped(storage: Storage) -> None:
    locks = [*storage.home.glob("addresses/*.json"), *storage.home.glob("workers/*")]
    if any(map(presence.is_held, locks)):
        message = f"Tunery is running on {storage.home}. Stop its API and its workers first."
        raise TuneryError(message, code="conflict")


def _check_is_unused(tx: Transaction) -> None:
    if _count(tx, Job) or _count(tx, File):
        raise TuneryError(
            "The database already has jobs or files, which a restore would replace. Move "
            "TUNERY_HOME aside and, with PostgreSQL, name a new database in TUNERY_DATABASE_URL.",
            code="conflict",
        )


def _release_running_work(tx: Transaction) -> None:
    """Requeues the jobs and plans that were running, without counting a failure against them."""
    for job in tx.scalars(select(Job).filter_by(status="running")).all():
        states.requeue(tx, job, "restored", "It was restored from a backup.")
    for plan in tx.scalars(select(PlanRequest).filter_by(status="running")).all():
        plans.release(plan)
    for table in (OpenChat, Worker):
        tx.execute(delete(table))


def _warnings(tx: Transaction, index: Index, storage: Storage) -> list[str]:
    if index.home == storage.home or not _count(tx, Dependency):
        return []
    return [
        f"The backup was made of {index.home}. Jobs that build on other jobs name those jobs' "
        f"weights by that path, so keep it as a link to {storage.home}, or restore there."
    ]


def _count(tx: Transaction, table: type[Job | File | Dependency]) -> int:
    return tx.scalar(select(func.count()).select_from(table)) or 0
