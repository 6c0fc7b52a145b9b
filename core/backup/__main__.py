"""The process behind `tunery backup` and `tunery restore`. It prints its result as JSON."""

import argparse
import json
import signal
import sys
from pathlib import Path

from pydantic import ValidationError
from sqlalchemy import inspect, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from core.backup.contents import Summary
from core.backup.create import back_up
from core.backup.restore import read_index, restore
from core.errors import TuneryError
from core.settings import Settings
from core.store.database import Database
from core.store.encryption import Cipher, lost_key_warning
from core.store.storage import Storage


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["backup", "restore"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that cleanup code runs
    act = _back_up if arguments.action == "backup" else _restore
    try:
        print(act(Settings(), arguments.folder.resolve()).model_dump_json())
    except TuneryError as error:
        _fail(error.message, error.code)
    except ValidationError as error:
        first = error.errors()[0]
        _fail(f"TUNERY_{str(first['loc'][0]).upper()}: {first['msg']}.", "invalid_setting")
    except (DBAPIError, ArgumentError) as error:
        cause = getattr(error, "orig", error)
        _fail(f"The database failed. Check TUNERY_DATABASE_URL: {cause}", "database_unavailable")
    except OSError as error:
        _fail(f"A copy failed. Check free space and permissions: {error}", "copy_failed")


def _back_up(settings: Settings, folder: Path) -> Summary:
    url = make_url(settings.database)
    is_absent = url.get_backend_name() == "sqlite" and not Path(url.database or "").is_file()
    if not is_absent and (settings.home / "jobs").is_dir():
        database = Database(settings.database)
        if inspect(database.engine).has_table("jobs"):
            summary = back_up(database, Storage(settings.home), folder)
            if settings.encryption_key:
                summary.warnings.append(
                    "The backup does not hold TUNERY_ENCRYPTION_KEY. Keep a copy of it, or the "
                    "webhook secrets and Hugging Face tokens cannot be restored."
                )
            return summary
    raise TuneryError(
        f"No service has run on {settings.home} with this database. Set TUNERY_HOME and "
        "TUNERY_DATABASE_URL as the service has them.",
        code="invalid_setting",
    )


def _restore(settings: Settings, folder: Path) -> Summary:
    read_index(folder)  # before anything is created
    storage = Storage(settings.home)
    database = Database(settings.database)
    summary = restore(database, storage, folder)
    with database.read() as tx:
        if warning := lost_key_warning(tx, Cipher(settings)):
            summary.warnings.append(warning)
    return summary


def _fail(message: str, code: str) -> None:
    print(json.dumps({"error": {"message": message, "code": code}}))
    sys.exit(1)


if __name__ == "__main__":
    main()
