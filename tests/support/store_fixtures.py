import pytest
from sqlalchemy import text

from core.store import accounts
from core.store.database import Database
from core.store.migrate import migrate
from tests.support import servers


@pytest.fixture(scope="session")
def postgresql_url():
    with servers.postgresql() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def empty(request, tmp_path):
    if request.param == "sqlite":
        database = Database(f"sqlite:///{tmp_path}/test.db")
    else:
        database = Database(request.getfixturevalue("postgresql_url").replace(":", "+psycopg:", 1))
        with database.write() as tx:
            tx.execute(text("DROP SCHEMA public CASCADE; CREATE SCHEMA public"))
    yield database
    database.engine.dispose()


@pytest.fixture
def database(empty):
    migrate(empty)
    with empty.write() as tx:
        accounts.set_admin_key(tx, "key")
    return empty


@pytest.fixture
def tx(database):
    with database.write() as transaction:
        yield transaction
