"""Stores webhooks, and tracks the attempts to deliver their messages."""

import base64
import secrets
from typing import Any

from sqlalchemy import Select, delete, func, select, text

from core.errors import TuneryError
from core.store import backoff
from core.store.database import Database, Transaction
from core.store.encryption import PLAIN_WEBHOOK_SECRET, Cipher, key_lost
from core.store.tables import Delivery, User, Webhook, new_id

MOST_OF_A_USER = 20
KEEP_SECONDS = 30 * 24 * 3600
_GONE = 410


def add(
    tx: Transaction, cipher: Cipher, user: User, url: str, events: list[str], format: str
) -> Webhook:
    if tx.scalars(select(func.count()).where(Webhook.owner_id == user.id)).one() >= MOST_OF_A_USER:
        message = f"A user may have up to {MOST_OF_A_USER} webhooks. Delete one first."
        raise TuneryError(message, code="limit_reached")
    secret = PLAIN_WEBHOOK_SECRET + base64.b64encode(secrets.token_bytes(32)).decode()
    webhook = Webhook(
        id=new_id("hook"),
        owner_id=user.id,
        url=url,
        events=events,
        format=format,
        secret=cipher.encrypt(secret),
        created_at=tx.now,
    )
    tx.add(webhook)
    tx.flush()
    return webhook


def secret_of(webhook: Webhook, cipher: Cipher) -> str:
    if secret := cipher.decrypt(webhook.secret):
        return secret
    raise key_lost("The webhook's secret", "Or register the URL again, and delete this endpoint.")


def encrypt_plain_secrets(database: Database, cipher: Cipher) -> None:
    """Encrypts the secrets that format version 1 stored in clear.

    This is not a migration, because a backup is migrated where its key may not be known.
    """
    plain = select(Webhook).where(Webhook.secret.startswith(PLAIN_WEBHOOK_SECRET, autoescape=True))
    with database.read() as tx:
        if tx.scalar(plain.limit(1)) is None:
            return
    with database.write() as tx:
        if database.is_sqlite:  # or the old text would stay in the file's free space
            tx.execute(text("PRAGMA secure_delete = ON"))
        for webhook in tx.scalars(plain).all():
            webhook.secret = cipher.encrypt(webhook.secret)
    if database.is_sqlite:
        with database.read() as tx:
            tx.execute(text("PRAGMA wal_checkpoint(TRUNCATE)"))


def endpoints_due(tx: Transaction) -> list[str]:
    return list(dict.fromkeys(tx.scalars(_due(tx, Delivery.webhook_id))))


def claim(tx: Transaction, webhook_id: str, lease_seconds: float) -> Delivery | None:
    """Leases a webhook's next due delivery, and returns it.

    If no outcome is recorded, as when the API is killed, it is due again when the lease ends.
    """
    delivery = tx.scalar(_due(tx, Delivery).where(Delivery.webhook_id == webhook_id).limit(1))
    if delivery:
        delivery.attempts += 1
        delivery.attempted_at, delivery.due_at = tx.now, tx.now + lease_seconds
    return delivery


def _due(tx: Transaction, what: Any) -> Select[Any]:
    return select(what).where(Delivery.due_at <= tx.now).order_by(Delivery.due_at, Delivery.number)


def record(tx: Transaction, sent: Delivery, status: int | None, error: str | None) -> None:
    delivery = tx.scalar(select(Delivery).filter_by(id=sent.id, attempts=sent.attempts))
    if delivery is None:  # it was deleted, or a later attempt has begun
        return
    delivery.response_status, delivery.error = status, error
    if error is None:
        delivery.status, delivery.due_at = "delivered", None
        return
    delivery.failures += 1
    is_final = delivery.job_id is None or status == _GONE
    delivery.due_at = None if is_final else backoff.next_try(tx.now, delivery.failures)
    delivery.status = "failed" if delivery.due_at is None else "pending"


def send_again(tx: Transaction, webhook: Webhook, delivery_id: str) -> Delivery:
    delivery = tx.scalar(select(Delivery).filter_by(id=delivery_id, webhook_id=webhook.id))
    if delivery is None:
        raise TuneryError(
            f"There is no delivery '{delivery_id[:100]}'. Give an `id` from GET "
            "/v1/webhooks/{id}/deliveries.",
            code="not_found",
        )
    delivery.status, delivery.due_at, delivery.failures = "pending", tx.now, 0
    return delivery


def forget_old(tx: Transaction) -> None:
    is_old = Delivery.created_at < tx.now - KEEP_SECONDS
    tx.execute(delete(Delivery).where(is_old, Delivery.status != "pending"))
