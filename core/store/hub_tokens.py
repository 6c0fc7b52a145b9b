"""Stores each user's own Hugging Face token, encrypted."""

from core.store.database import Transaction
from core.store.encryption import Cipher, key_lost
from core.store.tables import HubToken, User


def store(tx: Transaction, cipher: Cipher, user: User, token: str) -> None:
    tx.merge(HubToken(user_id=user.id, encrypted=cipher.encrypt(token), created_at=tx.now))


def token_of(tx: Transaction, cipher: Cipher, user_id: str) -> str | None:
    """Returns the user's token, or None if they have stored none."""
    stored = tx.get(HubToken, user_id)
    if stored is None:
        return None
    if token := cipher.decrypt(stored.encrypted):
        return token
    raise key_lost(
        f"The Hugging Face token of {tx.get_one(User, user_id).name}",
        "Or store the token again with `tunery hub-token set`.",
    )
