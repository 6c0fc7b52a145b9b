"""Copying a database's rows. A backup keeps them in SQLite, whichever database the service uses."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from alembic import command
from sqlalchemy import JSON, Connection, MetaData, Table, create_engine, func, select, text

from core.store.database import Database, Transaction
from core.store.migrate import alembic_config

_ROWS_AT_ONCE = 1000
_VERSION_TABLE = "alembic_version"


@contextmanager
def snapshot(database: Database, destination: Path) -> Iterator[Transaction]:
    """Copies the database to a SQLite file, as it is while the `with` block runs.

    The block holds the write lock. PostgreSQL's rows are copied after the lock is released.
    """
    if database.is_sqlite:
        with database.write() as tx:
            yield tx
            with (
                database.engine.connect() as source,
                closing(sqlite3.connect(destination)) as copy,
            ):
                driver = source.connection.driver_connection
                assert driver is not None
                driver.backup(copy)
                copy.execute("PRAGMA journal_mode = DELETE")  # so that it is one file
        return
    with database.engine.connect() as source:
        source.execution_options(isolation_level="REPEATABLE READ")
        with database.write() as tx:
            yield tx
            version = source.scalar(text(f"SELECT version_num FROM {_VERSION_TABLE}"))
            source.execute(text("SET LOCAL idle_in_transaction_session_timeout = 0"))
        with create_engine(f"sqlite:///{destination}").begin() as target:
            command.upgrade(alembic_config(target), version)
            replace_rows(source, target)


def replace_rows(source: Connection, target: Connection) -> None:
    """Replaces the rows of `target` with those of `source`. The schemas must be the same."""
    theirs = {table.name: table for table in _tables(source)}
    tables = _tables(target)
    for table in reversed(tables):
        target.execute(table.delete())
    for table in tables:
        query = select(theirs[table.name]).execution_options(yield_per=_ROWS_AT_ONCE)
        for rows in source.execute(query).mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])
        if (
            target.dialect.name == "postgresql"
            and (serial := table.autoincrement_column) is not None
        ):
            sequence = func.pg_get_serial_sequence(table.name, serial.name)
            target.execute(select(func.setval(sequence, func.max(serial))))


def _tables(connection: Connection) -> list[Table]:
    """Returns the tables as the database has them, each after those that it refers to."""
    schema = MetaData()
    schema.reflect(connection)
    own = [table for table in schema.sorted_tables if table.name != _VERSION_TABLE]
    for column in (column for table in own for column in table.columns):
        if isinstance(column.type, JSON):
            column.type = JSON(none_as_null=bool(column.nullable))
    return own
