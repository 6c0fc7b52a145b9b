"""Webhooks, and their deliveries."""

from typing import Annotated

from fastapi import APIRouter, Path, Response
from sqlalchemy import select

from api.background.webhook_hosts import allowed_url
from api.http.dependencies import Caller, Notify, TheService
from api.http.paging import After, Limit, by_id, page, position
from api.schemas.jobs import Deleted, Page
from api.schemas.webhooks import CreatedWebhook, DeliveryView, NewWebhook, WebhookView
from core.store import notices, webhooks
from core.store.accounts import find, visible_to
from core.store.tables import Delivery, Webhook

router = APIRouter(prefix="/webhooks", tags=["Webhooks"])
WebhookId = Annotated[str, Path(description="The webhook's id.")]


@router.post("")
def create_webhook(
    new: NewWebhook, response: Response, service: TheService, user: Caller
) -> CreatedWebhook:
    """Register an endpoint. A user may have 20. Its secret is shown only in this response."""
    url = str(allowed_url(new.url, service.settings.webhook_hosts))
    with service.database.write() as tx:
        events: list[str] = list(dict.fromkeys(new.events))
        webhook = webhooks.add(tx, service.cipher, user, url, events, new.format)
        secret = webhooks.secret_of(webhook, service.cipher)
        created = CreatedWebhook(**dict(_view(webhook)), secret=secret)
    response.headers["Cache-Control"] = "no-store"
    return created


@router.get("")
def list_webhooks(
    service: TheService, user: Caller, after: After = None, limit: Limit = 100
) -> Page[WebhookView]:
    """List endpoints, newest first. An admin sees everyone's; others see their own."""
    query = select(Webhook).where(visible_to(user, Webhook))
    with service.database.read() as tx:
        rows = tx.scalars(query.order_by(Webhook.created_at.desc(), Webhook.id))
        return by_id([_view(webhook) for webhook in rows], after, limit)


@router.get("/{webhook_id}")
def get_webhook(webhook_id: WebhookId, service: TheService, user: Caller) -> WebhookView:
    """Get one endpoint, without its secret."""
    with service.database.read() as tx:
        return _view(find(tx, user, Webhook, webhook_id))


@router.delete("/{webhook_id}")
def delete_webhook(webhook_id: WebhookId, service: TheService, user: Caller) -> Deleted:
    """Delete an endpoint with its deliveries, sent or not."""
    with service.database.write() as tx:
        tx.delete(find(tx, user, Webhook, webhook_id))
    return Deleted(id=webhook_id, object="webhook")


@router.post("/{webhook_id}/test")
def test_webhook(
    webhook_id: WebhookId, service: TheService, user: Caller, notify: Notify
) -> DeliveryView:
    """Send a `webhook.test` message, with one attempt. The deliveries show how it went."""
    with service.database.write() as tx:
        webhook = find(tx, user, Webhook, webhook_id)
        delivery = notices.add_delivery(tx, webhook, "webhook.test", {"id": webhook.id})
    notify()
    return _delivery_view(delivery)


@router.get("/{webhook_id}/deliveries")
def list_deliveries(
    webhook_id: WebhookId, service: TheService, user: Caller, after: After = None, limit: Limit = 20
) -> Page[DeliveryView]:
    """List deliveries, newest first. They are kept for 30 days, or until their job is deleted."""
    is_its_own = Delivery.webhook_id == webhook_id
    query = select(Delivery).where(is_its_own).order_by(Delivery.number.desc())
    with service.database.read() as tx:
        find(tx, user, Webhook, webhook_id)
        if after is not None:
            last = position(tx, Delivery.number, is_its_own, Delivery.id == after)
            query = query.where(Delivery.number < last)
        return page(tx, query, limit, _delivery_view)


@router.post("/{webhook_id}/deliveries/{delivery_id}/resend")
def resend_delivery(
    webhook_id: WebhookId,
    delivery_id: Annotated[str, Path(description="The delivery's id.")],
    service: TheService,
    user: Caller,
    notify: Notify,
) -> DeliveryView:
    """Send a message again now, with the same id and body, and a new day of retries."""
    with service.database.write() as tx:
        delivery = webhooks.send_again(tx, find(tx, user, Webhook, webhook_id), delivery_id)
    notify()
    return _delivery_view(delivery)


def _view(webhook: Webhook) -> WebhookView:
    stored = {name: getattr(webhook, name) for name in ("id", "url", "events", "format")}
    return WebhookView(**stored, owner=webhook.owner.name, created_at=int(webhook.created_at))


def _delivery_view(delivery: Delivery) -> DeliveryView:
    return DeliveryView(
        id=delivery.id,
        job_id=delivery.job_id,
        payload=delivery.payload,
        status=delivery.status,
        attempts=delivery.attempts,
        last_attempt_at=delivery.attempted_at and int(delivery.attempted_at),
        last_response_status=delivery.response_status,
        last_error=delivery.error,
        next_attempt_at=delivery.due_at and int(delivery.due_at),
        created_at=int(delivery.created_at),
    )
