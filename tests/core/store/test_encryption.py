"""Secrets at rest: the upgrade from format version 1, the key, and backups."""

import base64

import pytest
import standardwebhooks
from alembic import command
from pydantic import ValidationError
from sqlalchemy import func, select, text

from api.background.webhook_sender import send
from core.backup.create import back_up
from core.backup.restore import restore
from core.errors import TuneryError
from core.service import Service
from core.settings import Settings
from core.store import accounts, hub_tokens, people
from core.store.database import Database
from core.store.encryption import KEY_FILE, Cipher, lost_key_warning
from core.store.migrate import alembic_config
from core.store.storage import Storage
from core.store.tables import Delivery, HubToken, Webhook
from tests.support.receiver import Receiver
from tests.support.store_steps import user
from worker.process.redaction import Redactor

pytestmark = pytest.mark.xdist_group("store")
SECRET = "whsec_" + base64.b64encode(b"a secret of the first release...").decode()
TOKEN = "hf_adas-own-token"


def holders(folder, secret):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path for path in files if secret.encode() in path.read_bytes()]


def test_a_secret_that_format_1_stored_in_clear_is_encrypted_and_still_signs(empty, tmp_path):
    with Receiver() as receiver:
        with empty.engine.begin() as connection:
            command.upgrade(alembic_config(connection), "0006")
            for statement in (
                "INSERT INTO users (id, name, is_admin, created_at) VALUES ('u', 'ada', true, 0)",
                "INSERT INTO webhooks (id, owner_id, url, events, format, secret, created_at) "
                f"VALUES ('hook', 'u', '{receiver.url}/', '[]', 'tunery', '{SECRET}', 0)",
            ):
                connection.execute(text(statement))
        url = empty.engine.url.render_as_string(hide_password=False)
        empty.engine.dispose()
        for _ in range(2):  # The second start must not encrypt it again.
            service = Service.open(Settings(home=tmp_path / "home", database_url=url))
            with service.database.read() as tx:
                webhook = tx.get_one(Webhook, "hook")
            service.database.engine.dispose()
        assert "whsec_" not in webhook.secret and holders(tmp_path, SECRET[6:26]) == []

        delivery = Delivery(id="msg-1", payload={"type": "webhook.test"})
        assert send(webhook, delivery, service.cipher, [receiver.host]) == (204, None)
        [got] = receiver.requests
        assert standardwebhooks.Webhook(SECRET).verify(got.body, got.headers) == delivery.payload
        (tmp_path / "home" / KEY_FILE).unlink()
        status, error = send(webhook, delivery, service.cipher, [receiver.host])
        assert status is None and KEY_FILE in error and len(receiver.requests) == 1


def test_a_lost_key_is_named_and_works_again_once_it_is_put_back(tx, tmp_path):
    cipher, ada, file = (
        Cipher(Settings(home=tmp_path)),
        people.add_user(tx, "ada"),
        tmp_path / KEY_FILE,
    )
    hub_tokens.store(tx, cipher, ada, TOKEN)
    key = file.read_text()
    assert file.stat().st_mode & 0o777 == 0o600 and lost_key_warning(tx, cipher) is None

    file.unlink()
    hub_tokens.store(tx, cipher, user(tx), "hf_another")  # which makes a new key
    with pytest.raises(TuneryError, match=KEY_FILE) as raised:
        hub_tokens.token_of(tx, cipher, ada.id)
    assert raised.value.code == "encryption_key_lost"
    assert lost_key_warning(tx, cipher).startswith("1 of")

    as_setting = Cipher(Settings(home=tmp_path, encryption_key=key))
    assert lost_key_warning(tx, as_setting) is None
    file.write_text(file.read_text() + key)
    tokens = [hub_tokens.token_of(tx, cipher, each.id) for each in (ada, user(tx))]
    assert tokens == [TOKEN, "hf_another"]
    people.delete_user(tx, ada)
    assert tx.scalar(select(func.count()).select_from(HubToken)) == 1


def test_a_key_that_is_given_is_never_written_and_must_be_long(tmp_path):
    cipher = Cipher(Settings(home=tmp_path, encryption_key="k" * 32))
    assert cipher.decrypt(cipher.encrypt(TOKEN)) == TOKEN and not any(tmp_path.iterdir())
    with pytest.raises(ValidationError, match="32 random characters"):
        Settings(encryption_key="password")


def test_a_backup_restores_the_tokens_and_the_records_of_restricted_models(database, tmp_path):
    old, new = Storage(tmp_path / "old"), Storage(tmp_path / "new")
    with database.write() as tx:
        hub_tokens.store(tx, Cipher(Settings(home=old.home)), user(tx), TOKEN)
    (old.hub_records / "models--a--b").mkdir()
    (old.hub_records / "models--a--b" / "restricted").touch()
    assert back_up(database, old, tmp_path / "backup").warnings == []
    restored = Database(f"sqlite:///{new.home}/tunery.db")
    restore(restored, new, tmp_path / "backup")
    with restored.read() as tx:
        admin = accounts.user_of(tx, "key")
        assert hub_tokens.token_of(tx, Cipher(Settings(home=new.home)), admin.id) == TOKEN
    assert (new.hub_records / "models--a--b" / "restricted").exists()
    assert holders(tmp_path / "backup", TOKEN) == []


def test_a_users_token_is_hidden_in_what_a_stage_writes():
    redactor = Redactor()
    redactor.hide(TOKEN)
    halves = (b"Bearer " + TOKEN[:8].encode(), TOKEN[8:].encode() + b"\n")
    assert b"".join(map(redactor.feed, halves)) == b"Bearer [hidden]\n"


def test_a_judges_key_is_hidden_if_a_plug_in_prints_it(monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "sk-of-the-operator")
    monkeypatch.setenv("LOCAL_KEY", "EMPTY")
    redactor = Redactor(["JUDGE_API_KEY", "LOCAL_KEY", "UNSET_KEY"])
    redactor.hide(TOKEN)
    assert redactor.feed(b"sk-of-the-operator EMPTY\n") == b"[hidden] EMPTY\n"
