"""The tables of sweeps and their trials."""

from typing import Literal

from sqlalchemy import ForeignKey, Index, Text
from sqlalchemy.orm import Mapped, mapped_column, relationship

from core.store.tables.base import Base, Json, Serial, job_key, one_of, zero
from core.store.tables.jobs import Job
from core.store.tables.team import User

SweepStatus = Literal["running", "succeeded", "failed", "cancelled"]


class Sweep(Base):
    """A search over a grid of settings, which stops the worse trials early."""

    __tablename__ = "sweeps"
    __table_args__ = (
        one_of("status", SweepStatus),
        Index(None, "owner_id", "number"),
        Index(None, "owner_id", "idempotency_key", unique=True),
    )

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"))
    idempotency_key: Mapped[str | None]
    status: Mapped[SweepStatus] = mapped_column(Text, index=True)
    request: Mapped[Json]  # as submitted
    grid: Mapped[Json]  # the request's own, or the default one
    metric: Mapped[str]
    lower_is_better: Mapped[bool]
    rounds: Mapped[list[Json]]  # each is a core.spec.sweep.Round
    round: Mapped[int] = zero()  # how many of them are decided
    best_id: Mapped[str | None]  # the winning job, which may since have been deleted
    findings: Mapped[list[Json]]
    error: Mapped[Json | None]
    created_at: Mapped[float]
    finished_at: Mapped[float | None]

    owner: Mapped[User] = relationship(lazy="joined", innerjoin=True)
    trials: Mapped[list["Trial"]] = relationship(viewonly=True, order_by="Trial.position")


class Trial(Base):
    """The job that tries one point of a sweep's grid."""

    __tablename__ = "trials"

    job_id: Mapped[str] = job_key(primary_key=True)
    sweep_id: Mapped[str] = mapped_column(ForeignKey("sweeps.id", ondelete="CASCADE"), index=True)
    position: Mapped[int]  # in the grid's order
    settings: Mapped[Json]
    # The share of its steps after which it pauses to be compared. Null once it has lost or won.
    pause_after: Mapped[float | None]
    scores: Mapped[list[Json]]  # its step and held-out value in each round that it has finished
    # The held-out measures that a round may still need, by step.
    measures: Mapped[Json] = mapped_column(deferred=True)

    job: Mapped[Job] = relationship(lazy="joined", innerjoin=True)
    sweep: Mapped[Sweep] = relationship(viewonly=True)
