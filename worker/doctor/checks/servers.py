"""Checks the database and the broker. It opens them its own way, so as to create no files."""

from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from kombu import Connection
from sqlalchemy import URL, Engine, NullPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from core.settings import Settings
from core.store.migrate import alembic_config
from worker.doctor.checks import Finding, first_line
from worker.doctor.checks.storage import why_not_writable

_SECONDS = 5
_URL_FORMS = "postgresql://user:password@host/db, with the password percent-encoded"


def check_database(settings: Settings) -> Iterator[Finding]:
    try:
        url = make_url(settings.database)
    except (ArgumentError, ValueError):
        url = None
    if url is None or url.get_backend_name() not in ("sqlite", "postgresql"):
        fix = f"Set it to {_URL_FORMS}; or unset it for SQLite."
        yield Finding("fail", "TUNERY_DATABASE_URL is no SQLite or PostgreSQL URL.", fix)
    elif url.get_backend_name() == "sqlite":
        yield _sqlite(Path(url.database or ""), is_default=settings.database_url is None)
    else:
        engine = create_engine(url, connect_args={"connect_timeout": _SECONDS})
        place = f"PostgreSQL at {url.host or 'its socket'}:{url.port or 5432}"
        yield _schema(engine, place, f"Start it, or correct TUNERY_DATABASE_URL: {_URL_FORMS}.")


def _sqlite(file: Path, *, is_default: bool) -> Finding:
    if problem := why_not_writable(file):
        return Finding("fail", problem, "Run as the service's user, or give it the file.")
    if not (is_default or file.parent.is_dir()):
        return Finding("fail", f"There is no folder {file.parent}.", "Make it.")
    if not file.exists():
        return Finding("ok", f"SQLite at {file} will be made at the first start.")
    # Without a journal the file is complete, and opening it as immutable creates no journal.
    has_log = any(Path(f"{file}-{log}").exists() for log in ("wal", "journal"))
    options = {"uri": "true"} | ({"mode": "ro"} if has_log else {"immutable": "1"})
    url = URL.create("sqlite", database=f"file:{quote(str(file))}", query=options)
    fix = "If it is damaged, restore it from a backup. After a crash, a start may recover it."
    return _schema(create_engine(url), f"SQLite at {file}", fix)


def _schema(engine: Engine, place: str, fix: str) -> Finding:
    try:
        with engine.connect() as connection:
            found = MigrationContext.configure(connection).get_current_revision()
            scripts = ScriptDirectory.from_config(alembic_config(connection))
    except DBAPIError as error:
        return Finding("fail", f"{place} does not open: {first_line(error.orig or error)}.", fix)
    finally:
        engine.dispose()
    newest, *older = [script.revision for script in scripts.walk_revisions()]
    if found == newest:
        return Finding("ok", f"{place} has this release's schema, {found}.")
    if found is None:
        return Finding("ok", f"{place} is empty, and gets its tables at the first start.")
    if found in older:
        fix = "Back it up: the next start migrates it, and there is no way down."
        return Finding("warn", f"{place} has schema {found}; this release has {newest}.", fix)
    fix = "Upgrade Tunery here, or restore the backup."
    return Finding("fail", f"{place} has schema {found}, of a newer release than this.", fix)


def check_broker(settings: Settings) -> Iterator[Finding]:
    if (name := settings.broker.removeprefix("sqla+sqlite:///")) != settings.broker:
        if problem := why_not_writable(Path(name)):
            yield Finding("fail", problem, "Run as the service's user, or give it the file.")
        else:
            yield Finding("ok", f"A SQLite file, {name}, which needs no server.")
        return
    fix = "Start it, or correct TUNERY_BROKER_URL: redis://:password@host:6379/0."
    if "://" not in settings.broker:  # kombu would take it for the name of an AMQP host
        yield Finding("fail", "TUNERY_BROKER_URL is no URL.", fix)
        return
    try:
        yield Finding("ok", f"{_connect(settings.broker)} answers.")
    except Exception as error:  # each transport has errors of its own
        yield Finding("fail", f"The broker does not answer: {first_line(error)}.", fix)


def _connect(broker: str) -> str:
    if broker.startswith("sqla+"):  # kombu would connect only to create its tables
        with create_engine(broker.removeprefix("sqla+"), poolclass=NullPool).connect() as to:
            return f"{to.engine.name} at {to.engine.url.host}"
    waits = {"socket_timeout": _SECONDS, "socket_connect_timeout": _SECONDS}
    with Connection(broker, connect_timeout=_SECONDS, transport_options=waits) as connection:
        connection.ensure_connection(max_retries=0)
        return f"{connection.transport.driver_name} at {connection.host}"
