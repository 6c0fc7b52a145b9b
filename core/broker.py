"""Wakes workers through Celery. A message carries no work: the worker reads that from SQL."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Literal, get_args

from celery import Celery
from filelock import FileLock
from kombu.transport import sqlalchemy as sql_transport

from core.store.database import create_private

Queue = Literal["plans", "jobs", "chats"]
TASKS: dict[Queue, str] = {queue: f"tunery.look_for_{queue}" for queue in get_args(Queue)}
_SQLITE = "sqla+sqlite:///"

# As a transport option this would be passed on to create_engine, which refuses it.
sql_transport.Transport.polling_interval = 0.2


class Broker:
    def __init__(self, url: str) -> None:
        # Celery's environment variables override its arguments. Any that are set belong to another
        # application.
        for name in [name for name in os.environ if name.startswith("CELERY_")]:
            del os.environ[name]
        self._file = Path(url.removeprefix(_SQLITE)) if url.startswith(_SQLITE) else None
        options = {"socket_timeout": 5, "socket_connect_timeout": 2, "health_check_interval": 10}
        self.app = Celery("tunery", broker=url, set_as_current=False)
        self.app.conf.update(
            broker_transport_options={} if url.startswith("sqla+") else options,
            broker_connection_max_retries=None,
            broker_connection_retry_on_startup=True,
            task_ignore_result=True,
            task_publish_retry=False,  # the sweeper sends it again
            worker_enable_remote_control=False,
            worker_prefetch_multiplier=0,  # a task returns at once, so none waits behind another
        )
        if self._file:
            self._create_tables(self._file)

    def wake(self, queue: Queue, workers: int) -> None:
        with self.app.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
            for _ in range(workers):
                self.app.send_task(TASKS[queue], queue=queue, connection=connection)

    def prune(self) -> None:
        """Deletes delivered messages, which the SQL transport would otherwise keep for ever."""
        if self._file:
            with closing(sqlite3.connect(self._file)) as connection, connection:
                connection.execute("DELETE FROM kombu_message WHERE NOT visible")

    def _create_tables(self, file: Path) -> None:
        """Creates the broker's tables under a lock, because two processes doing so at once
        crash."""
        with FileLock(file.with_suffix(".lock")):
            if file.exists() and _is_corrupt(file):
                file.unlink()  # safe: the sweeper sends every wake-up again
            create_private(file)
            with self.app.connection_for_write() as connection:
                for queue in TASKS:
                    connection.default_channel.queue_declare(queue)


def _is_corrupt(file: Path) -> bool:
    try:
        with closing(sqlite3.connect(file)) as connection:
            return bool(connection.execute("PRAGMA quick_check").fetchone() != ("ok",))
    except sqlite3.OperationalError:
        raise
    except sqlite3.DatabaseError:
        return True
