"""Opens what the API and a worker both need: settings, storage, database and broker."""

import logging
import sys
from dataclasses import dataclass
from typing import Self

from pydantic import ValidationError
from sqlalchemy import event
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, OperationalError

from core.broker import Broker
from core.errors import TuneryError, explain
from core.settings import Settings
from core.store.database import Database
from core.store.migrate import migrate
from core.store.storage import RESERVE_BYTES, Storage


@dataclass(frozen=True)
class Service:
    settings: Settings
    storage: Storage
    database: Database
    broker: Broker

    @classmethod
    def open(cls, settings: Settings) -> Self:
        storage = Storage(settings.home)
        database = Database(settings.database, idle_seconds=max(settings.lease_seconds / 3, 5))

        @event.listens_for(database.engine, "handle_error")
        def make_room(context: ExceptionContext) -> None:
            if explain(context.original_exception).code == "disk_full":
                storage.release_reserve()

        if storage.free_bytes() < RESERVE_BYTES:
            storage.release_reserve()  # starting writes a few small files
        migrate(database)
        storage.keep_reserve()
        return cls(settings, storage, database, Broker(settings.broker))


def open_or_exit(process: str) -> Service:
    """Opens the service for a command. A bad setting exits with one line, not a traceback."""
    logging.basicConfig(format=f"%(asctime)s {process} %(levelname)s %(message)s")
    logging.getLogger("tunery").setLevel(logging.INFO)
    try:
        return Service.open(Settings())
    except ValidationError as error:
        first = error.errors()[0]
        sys.exit(f"TUNERY_{str(first['loc'][0]).upper()}: {first['msg']}.")
    except (OperationalError, ArgumentError) as error:
        cause = getattr(error, "orig", error)
        sys.exit(f"The database does not open. Check TUNERY_DATABASE_URL: {cause}")
    except OSError as error:
        sys.exit(f"The storage folder does not open. Check TUNERY_HOME: {error}")
    except TuneryError as error:
        sys.exit(error.message)
