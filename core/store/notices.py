"""Queues webhook deliveries and tracker feeds, in the transaction that changes a job's status."""

from datetime import UTC, datetime

from sqlalchemy import select

from core.protocol.trackers import Position
from core.store.database import Transaction
from core.store.tables import Delivery, Feed, Job, Json, Webhook, new_id


def announce_end(tx: Transaction, job: Job) -> None:
    kind = f"job.{job.status}"
    for webhook in tx.scalars(select(Webhook).where(Webhook.owner_id == job.owner_id)).all():
        if kind not in webhook.events or not webhook.owner.is_active:
            continue
        if webhook.format == "openai":
            add_delivery(tx, webhook, f"fine_tuning.{kind}", {"id": job.id}, job.id)
        else:
            add_delivery(tx, webhook, kind, _ending(job), job.id)


def add_delivery(
    tx: Transaction, webhook: Webhook, kind: str, data: Json, job_id: str | None = None
) -> Delivery:
    payload = {"id": new_id("msg"), "object": "event", "type": kind, "created_at": int(tx.now)}
    if webhook.format != "openai":
        payload["timestamp"] = datetime.fromtimestamp(int(tx.now), UTC).isoformat()
    delivery = Delivery(
        id=payload["id"],
        webhook_id=webhook.id,
        job_id=job_id,
        payload=payload | {"data": data},
        status="pending",
        due_at=tx.now,
        created_at=tx.now,
    )
    tx.add(delivery)
    return delivery


def _ending(job: Job) -> Json:
    return {
        "id": job.id,
        "name": job.name,
        "owner": job.owner.name,
        "metadata": job.spec.get("metadata", {}),
        "status": job.status,
        "error": job.error,
        "verdict": (job.report or {}).get("verdict"),
        "step": job.progress["step"],
        "total_steps": job.progress["total_steps"],
    }


def wake_feeds(tx: Transaction, job: Job) -> None:
    """Makes the job's tracker feeds due, and creates any that are missing.

    A job that never got a device has no feeds. A feed that is being sent, or is waiting for a
    retry, keeps its due time.
    """
    for tracker in job.spec.get("trackers", []) if job.attempt else []:
        feed = tx.get(Feed, (job.id, tracker["type"]))
        if feed is None:
            start = Position().model_dump()
            tx.add(Feed(job_id=job.id, type=tracker["type"], position=start, due_at=tx.now))
        elif feed.due_at is None:
            feed.due_at, feed.failures = tx.now, 0
