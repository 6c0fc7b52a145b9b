"""Drafts a migration from the changes in `core/store/tables`.

python -m migrations.draft 0002 "Add webhooks"
"""

import sys
import tempfile

from alembic import command

from core.store.database import Database
from core.store.migrate import alembic_config, migrate

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        database = Database(f"sqlite:///{folder}/draft.db")
        migrate(database)
        with database.engine.connect() as connection:
            revision, message = sys.argv[1:]
            command.revision(alembic_config(connection), message, True, rev_id=revision)
