"""Migrates the database to this release's schema, at every start."""

from importlib.resources import files

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import Connection

from core.errors import TuneryError
from core.store.database import Database


def alembic_config(connection: Connection) -> Config:
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(files("migrations")).replace("%", "%%"))
    return config


def migrate(database: Database) -> None:
    """Applies all pending migrations.

    It is one transaction under the write lock, so processes may start together or die halfway.
    """
    with database.engine.connect() as connection:
        if database.is_sqlite:
            # Altering a table copies and drops it, which would cascade to its children's rows.
            connection.exec_driver_sql("PRAGMA foreign_keys = OFF")
        try:
            if not database.is_sqlite:
                connection.exec_driver_sql("SET idle_in_transaction_session_timeout = 0")
            database.lock(connection)
            command.upgrade(alembic_config(connection), "head")
            connection.commit()
        except CommandError as error:
            raise TuneryError(
                f"The database was written by a newer Tunery ({error}). Upgrade this one.",
                code="invalid_setting",
            ) from error
        finally:
            connection.invalidate()  # the pool must not reuse it with foreign keys off
