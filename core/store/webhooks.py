"""Stores webhooks, and tracks the attempts to deliver their messages."""

import base64
import secrets
from typing import Any

from sqlalchemy import Select, delete, func, select

from core.errors import TuneryError
from core.store import backoff
from core.store.database import Transaction
from core.store.tables import Delivery, User, Webhook, new_id

MOST_OF_A_USER = 20
KEEP_SECONDS = 30 * 24 * 3600
_GONE = 410


def add(tx: Transaction, user: User, url: str, events: list[str], format: str) -> Webhook:
    if tx.scalars(select(func.count()).where(Webhook.owner_id == user.id)).one() >= MOST_OF_A_USER:
        message = f"A user may have up to {MOST_OF_A_USER} webhooks. Delete one first."
        raise TuneryError(message, code="limit_reached")
    webhook = Webhook(
        id=new_id("hook"),
        owner_id=user.id,
        url=url,
        events=events,
        format=format,
        secret=f"whsec_{base64.b64encode(secrets.token_bytes(32)).decode()}",
        created_at=tx.now,
    )
    tx.add(webhook)
    tx.flush()
    return webhook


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
