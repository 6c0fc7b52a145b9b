"""The tables of what is sent to webhooks and trackers."""

from sqlalchemy import (
    CheckConstraint,
    ForeignKey,
    Index,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from core.store.tables.base import Base, DeliveryStatus, Json, Serial, job_key, one_of, zero
from core.store.tables.team import User


class Webhook(Base):
    """An endpoint that is told when its owner's jobs end."""

    __tablename__ = "webhooks"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"), index=True)
    url: Mapped[str]
    events: Mapped[list[str]]
    format: Mapped[str]
    secret: Mapped[str]  # encrypted and not hashed, because it signs each message
    created_at: Mapped[float]

    owner: Mapped[User] = relationship(lazy="joined", innerjoin=True)


class Delivery(Base):
    """One message to one endpoint."""

    __tablename__ = "deliveries"
    __table_args__ = (
        one_of("status", DeliveryStatus),
        CheckConstraint("(status = 'pending') = (due_at IS NOT NULL)", name="due"),
        Index(None, "webhook_id", "number"),
    )

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    webhook_id: Mapped[str] = mapped_column(ForeignKey("webhooks.id", ondelete="CASCADE"))
    job_id: Mapped[str | None] = job_key(index=True)  # null for a test
    payload: Mapped[Json]
    status: Mapped[DeliveryStatus]
    # When to send it next. While it is being sent, this is the end of the sender's lease.
    due_at: Mapped[float | None] = mapped_column(index=True)
    attempts: Mapped[int] = zero()  # only the latest attempt's outcome is recorded
    failures: Mapped[int] = zero()  # since it was created or last resent by a user
    attempted_at: Mapped[float | None]
    response_status: Mapped[int | None]
    error: Mapped[str | None]
    created_at: Mapped[float] = mapped_column(index=True)


class Feed(Base):
    """How much of a job's history has been sent to one of its trackers."""

    __tablename__ = "feeds"

    job_id: Mapped[str] = job_key(primary_key=True)
    type: Mapped[str] = mapped_column(primary_key=True)
    # When to send more. While it is being sent, this is the end of the sender's lease.
    due_at: Mapped[float | None] = mapped_column(index=True)
    attempt: Mapped[int] = zero()  # only the latest attempt may write
    failures: Mapped[int] = zero()  # in a row
    position: Mapped[Json]  # a core.protocol.trackers.Position
    url: Mapped[str | None]
    path: Mapped[str | None]
    error: Mapped[str | None]
