"""The tables of jobs: their plans, attempts, history, checkpoints and artifacts."""

from sqlalchemy import (
    CheckConstraint,
    ForeignKey,
    Index,
    UniqueConstraint,
    false,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from core.store.tables.base import (
    Base,
    JobStatus,
    Json,
    PlanStatus,
    Serial,
    StopReason,
    flag,
    job_key,
    one_of,
    zero,
)
from core.store.tables.team import User


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        one_of("status", JobStatus),
        CheckConstraint("(status = 'running') = (lease_expires_at IS NOT NULL)", name="lease"),
        CheckConstraint("(status = 'failed') = (error IS NOT NULL)", name="error"),
        Index(None, "status", "number"),
        Index(None, "owner_id", "number"),
        Index(None, "owner_id", "status", "number"),
        Index(None, "shared", "number"),
        Index(None, "owner_id", "idempotency_key", unique=True),
    )

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id"))
    shared: Mapped[bool] = flag()
    idempotency_key: Mapped[str | None]
    name: Mapped[str | None] = mapped_column(index=True)
    status: Mapped[JobStatus]
    priority: Mapped[int]
    spec: Mapped[Json]  # as submitted
    resolved_aliases: Mapped[list[Json] | None]  # the aliases that the ids in `spec` were given as
    openai: Mapped[Json | None]  # from OpenAI's routes: `model`, `grader` and the `ft:` name
    client_handlers: Mapped[Json | None]  # see job_handlers.py
    code_hashes: Mapped[Json | None]  # the SHA-256 of its plug-ins and its owner's functions
    needs: Mapped[Json | None]  # copied from the plan, so that scheduling reads no plans
    pace: Mapped[Json | None]  # see durations.py
    runs_alone: Mapped[bool] = flag()  # set after it runs out of memory on a shared device
    is_reserving: Mapped[bool] = flag()
    stop_reason: Mapped[StopReason | None]  # why a running job must checkpoint and stop
    time_limit_seconds: Mapped[int | None]
    seconds_used: Mapped[float] = zero()  # by attempts that have ended
    failures: Mapped[int] = zero()  # since the last checkpoint
    disk_bytes: Mapped[int] = zero()  # the plan's estimate of the peak of `stored_bytes`
    stored_bytes: Mapped[int] = zero()
    attempt: Mapped[int] = mapped_column(default=0)  # only this attempt may write
    lease_expires_at: Mapped[float | None]
    progress: Mapped[Json]
    error: Mapped[Json | None]
    report: Mapped[Json | None]
    created_at: Mapped[float]
    started_at: Mapped[float | None]
    finished_at: Mapped[float | None]

    owner: Mapped[User] = relationship(lazy="joined", innerjoin=True)
    plan: Mapped["PlanRequest"] = relationship(viewonly=True)


class JobLabel(Base):
    """A copy of a job's metadata with one row per key, so that filters can use an index."""

    __tablename__ = "job_labels"
    __table_args__ = (Index(None, "key", "value"),)

    job_id: Mapped[str] = job_key(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class PlanRequest(Base):
    """Light work for a worker: a plan with or without a job, listing modules, or trying graders."""

    __tablename__ = "plans"
    __table_args__ = (
        one_of("status", PlanStatus),
        CheckConstraint("(status = 'running') = (lease_expires_at IS NOT NULL)", name="lease"),
        Index(None, "status", "created_at"),
        Index(None, "owner_id", "started_at"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id"))
    job_id: Mapped[str | None] = job_key(unique=True)
    stage: Mapped[str]
    status: Mapped[PlanStatus]
    spec: Mapped[Json]
    attempt: Mapped[int] = mapped_column(default=0)
    worker_id: Mapped[str | None]
    lost_attempts: Mapped[int] = mapped_column(default=0)
    lease_expires_at: Mapped[float | None]
    result: Mapped[Json | None]
    prepared_attempt: Mapped[int | None]  # the attempt whose folder holds the tokens
    prepared_bytes: Mapped[int] = zero()
    # True if it was made from the plans of unfinished jobs. It is made again once they succeed.
    is_provisional: Mapped[bool] = mapped_column(default=False, server_default=false(), index=True)
    error: Mapped[Json | None]
    created_at: Mapped[float]
    started_at: Mapped[float | None]  # of its latest attempt


class Dependency(Base):
    """An earlier job that a plan's spec names. A plan without a job drops these when it ends."""

    __tablename__ = "dependencies"

    plan_id: Mapped[str] = mapped_column(
        ForeignKey("plans.id", ondelete="CASCADE"), primary_key=True
    )
    param: Mapped[str] = mapped_column(primary_key=True)
    needed_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    # It needs no foreign key: the checkpoint's job cannot be deleted, and pruning checks this.
    checkpoint_id: Mapped[str | None]


class Attempt(Base):
    """One uninterrupted run of a job on its devices."""

    __tablename__ = "attempts"
    __table_args__ = (Index(None, "ended_at"),)

    job_id: Mapped[str] = job_key(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    worker_id: Mapped[str]
    devices: Mapped[list[Json]]
    started_at: Mapped[float]
    training_since: Mapped[float | None]  # its first step, where its time slice starts
    is_borrowing: Mapped[bool] = flag()
    ended_at: Mapped[float | None]
    outcome: Mapped[str | None]
    made_progress: Mapped[bool] = mapped_column(default=False)  # whether it saved a checkpoint


class Event(Base):
    __tablename__ = "events"
    __table_args__ = (Index(None, "job_id", "number"),)

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    job_id: Mapped[str] = job_key()
    type: Mapped[str]
    level: Mapped[str]
    message: Mapped[str]
    data: Mapped[Json]
    created_at: Mapped[float]


class Metric(Base):
    __tablename__ = "metrics"

    job_id: Mapped[str] = job_key(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    values: Mapped[Json]
    created_at: Mapped[float | None]


class Sample(Base):
    """A completion that RL sampled in a step, with its scores."""

    __tablename__ = "samples"

    job_id: Mapped[str] = job_key(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[Json]


class Checkpoint(Base):
    __tablename__ = "checkpoints"
    __table_args__ = (UniqueConstraint("job_id", "step"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = job_key()
    step: Mapped[int]
    tag: Mapped[str | None]
    path: Mapped[str]
    manifest: Mapped[Json]
    created_at: Mapped[float]

    @property
    def name(self) -> str:
        return f"checkpoint-{self.step}"


class Artifact(Base):
    __tablename__ = "artifacts"

    job_id: Mapped[str] = job_key(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    path: Mapped[str]
    manifest: Mapped[Json]
    created_at: Mapped[float]
