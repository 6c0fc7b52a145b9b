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
from core.protocol.hub import HubUser
from core.settings import Settings
from core.store import hub_tokens, webhooks
from core.store.database import Database, Transaction
from core.store.encryption import Cipher, lost_key_warning
from core.store.migrate import migrate
from core.store.storage import RESERVE_BYTES, Storage


@dataclass(frozen=True)
class Service:
    settings: Settings
    storage: Storage
    database: Database
    broker: Broker
    cipher: Cipher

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
        cipher = Cipher(settings)
        webhooks.encrypt_plain_secrets(database, cipher)
        with database.read() as tx:
            if warning := lost_key_warning(tx, cipher):
                logging.getLogger("tunery").error(warning)
        return cls(settings, storage, database, Broker(settings.broker), cipher)

    def hub_user(self, tx: Transaction, user_id: str) -> HubUser:
        """Returns a user's access to the Hugging Face Hub."""
        token = hub_tokens.token_of(tx, self.cipher, user_id)
        return HubUser(records=self.storage.hub_records, token=token)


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
