"""Encrypts the secrets that the database must give back: webhook secrets and hub tokens.

The key is kept out of SQL, so a copy of the database reveals none of them.
"""

import base64
import hashlib
from pathlib import Path

from cryptography.fernet import Fernet, InvalidToken, MultiFernet
from sqlalchemy import select

from core.errors import TuneryError
from core.settings import Settings
from core.store.accounts import secret_from
from core.store.database import Transaction
from core.store.tables import HubToken, Webhook

KEY_FILE = "encryption.key"
PLAIN_WEBHOOK_SECRET = "whsec_"  # how a webhook's secret begins; no encrypted value does
FIND_THE_KEY = (
    f"The operator can put {KEY_FILE} back in TUNERY_HOME from a backup, or set "
    "TUNERY_ENCRYPTION_KEY as it was, on the API and every worker."
)


class Cipher:
    """Encrypts with the first key, and decrypts with any.

    The keys are TUNERY_ENCRYPTION_KEY, if it is set, and then each line of the key file. The file
    is read for each use, so one that is put back works without a restart.
    """

    def __init__(self, settings: Settings) -> None:
        self._file: Path = settings.home / KEY_FILE
        key = settings.encryption_key
        self._given = [key.get_secret_value().strip()] if key else []

    def encrypt(self, secret: str) -> str:
        """Encrypts a secret, and creates the key file if there is no key.

        Call it within a write transaction, so that two processes cannot both create the file.
        """
        first = (self._keys() or [secret_from(self._file)])[0]
        return _fernet(first).encrypt(secret.encode()).decode()

    def decrypt(self, encrypted: str) -> str | None:
        """Returns the secret, or None if none of the keys is the one that encrypted it."""
        if not (keys := self._keys()):
            return None
        try:
            return MultiFernet(map(_fernet, keys)).decrypt(encrypted).decode()
        except InvalidToken:
            return None

    def _keys(self) -> list[str]:
        return self._given + (self._file.read_text().split() if self._file.exists() else [])


def _fernet(key: str) -> Fernet:
    """Returns the cipher of a key. A fast hash is enough to shape a long random one for Fernet."""
    return Fernet(base64.urlsafe_b64encode(hashlib.sha256(key.encode()).digest()))


def key_lost(what: str, otherwise: str) -> TuneryError:
    """Returns the error for a secret that cannot be decrypted. `otherwise` is the user's fix."""
    message = f"{what} cannot be decrypted, as its key is missing. {FIND_THE_KEY} {otherwise}"
    return TuneryError(message, code="encryption_key_lost")


def lost_key_warning(tx: Transaction, cipher: Cipher) -> str | None:
    """Returns a warning for the operator if any stored secret cannot be decrypted."""
    stored = [*tx.scalars(select(Webhook.secret)), *tx.scalars(select(HubToken.encrypted))]
    encrypted = [each for each in stored if not each.startswith(PLAIN_WEBHOOK_SECRET)]
    lost = sum(cipher.decrypt(each) is None for each in encrypted)
    if not lost:
        return None
    return (
        f"{lost} of the stored webhook secrets and Hugging Face tokens cannot be decrypted, as "
        f"their key is missing. {FIND_THE_KEY} Otherwise their owners must store them again."
    )
