"""Transactions on SQLite and PostgreSQL: any number may read, and one writes at a time.

A single write lock makes claims, limits and lease checks correct with no need for row locks.
"""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, Engine, create_engine, event, make_url, text
from sqlalchemy.orm import Session

from core.errors import TuneryError

_LOCK = text(
    "SELECT extract(epoch FROM clock_timestamp()) FROM pg_advisory_xact_lock(hashtext('tunery'))"
)
_CLOCK = text("SELECT extract(epoch FROM clock_timestamp())")
_WAIT_SECONDS = 30


class Transaction(Session):
    now: float  # by the database's clock, which workers on other hosts share

    def after_commit(self, action: Callable[[], object]) -> None:
        """Runs `action` after the commit. Use it for what cannot be undone, such as deletions."""
        self.info.setdefault("after_commit", []).append(action)


class Database:
    def __init__(self, url: str, idle_seconds: float = _WAIT_SECONDS) -> None:
        backend = make_url(url).get_backend_name()
        if backend not in ("sqlite", "postgresql"):
            raise TuneryError(
                "TUNERY_DATABASE_URL must start with sqlite:/// or postgresql://.",
                code="invalid_setting",
            )
        self.is_sqlite = backend == "sqlite"
        self.engine = (
            _sqlite_engine(url) if self.is_sqlite else _postgresql_engine(url, idle_seconds)
        )

    @contextmanager
    def read(self) -> Iterator[Transaction]:
        with Transaction(self.engine, expire_on_commit=False) as transaction:
            transaction.now = time.time() if self.is_sqlite else float(transaction.scalar(_CLOCK))
            yield transaction

    @contextmanager
    def write(self) -> Iterator[Transaction]:
        with Transaction(self.engine, expire_on_commit=False) as transaction:
            transaction.now = self.lock(transaction.connection())
            yield transaction
            transaction.commit()
        for action in transaction.info.get("after_commit", []):
            action()

    def lock(self, connection: Connection) -> float:
        """Takes the write lock until the transaction ends, and returns the database's time."""
        if self.is_sqlite:
            connection.exec_driver_sql("BEGIN IMMEDIATE")
            return time.time()
        return float(connection.scalar(_LOCK))


def _sqlite_engine(url: str) -> Engine:
    if path := make_url(url).database:
        create_private(Path(path))
    # Keep a connection for each of the API's threads, as a new one must read the whole schema.
    waits = {"timeout": _WAIT_SECONDS}
    engine = create_engine(url, connect_args=waits, pool_size=45, max_overflow=-1)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        connection.isolation_level = None  # `lock` begins transactions, not the driver
        connection.execute("PRAGMA foreign_keys = ON")
        mode = "WAL" if wal_is_safe(sqlite3.sqlite_version_info) else "DELETE"
        connection.execute(f"PRAGMA journal_mode = {mode}")

    return engine


def create_private(path: Path) -> None:
    """Creates an empty file that only its owner can read, unless the file exists."""
    # Never open an existing file: closing any descriptor drops this process's SQLite locks on it.
    if not path.exists():
        path.touch(mode=0o600)


def wal_is_safe(version: tuple[int, ...]) -> bool:
    """Returns whether this SQLite has the fix for WAL corruption when several processes write."""
    backports = {(3, 44): 6, (3, 50): 7}
    return version >= (3, 51, 3) or version[2] >= backports.get((version[0], version[1]), 10**6)


def _postgresql_engine(url: str, idle_seconds: float) -> Engine:
    # All connections are kept: each new one starts a process on the server.
    pool = {"pool_size": 20, "max_overflow": 0, "pool_pre_ping": True}
    engine = create_engine(url, connect_args={"connect_timeout": 10}, **pool)

    @event.listens_for(engine, "connect")
    def configure(connection: Any, _: Any) -> None:
        # Otherwise a frozen process could hold the write lock until every other lease ran out.
        connection.execute(f"SET idle_in_transaction_session_timeout = {int(idle_seconds * 1000)}")
        connection.commit()

    return engine
