"""The SQL tables. `migrations/` builds them, and a test shows that the two agree.

Times are Unix seconds, since SQLite drops time zones. Paths are relative to TUNERY_HOME.
"""

import secrets
from typing import Any, ClassVar, Literal, get_args

from sqlalchemy import (
    JSON,
    BigInteger,
    CheckConstraint,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Text,
    UniqueConstraint,
    false,
    text,
    true,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

JobStatus = Literal[
    "validating", "waiting", "queued", "running", "paused", "succeeded", "failed", "cancelled"
]
PlanStatus = Literal["pending", "running", "succeeded", "failed"]
StopReason = Literal["pause", "drain", "time_limit", "priority", "time_slice", "reservation"]
DeliveryStatus = Literal["pending", "delivered", "failed"]
Json = dict[str, Any]

# SQLite numbers rows by itself only for a key of exactly this type.
_Serial = BigInteger().with_variant(Integer(), "sqlite")


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"


def _one_of(column: str, values: Any) -> CheckConstraint:
    return CheckConstraint(f"{column} IN {get_args(values)}", name=column)


def _zero() -> Any:
    return mapped_column(default=0, server_default=text("0"))


def _flag(default: bool = False) -> Any:
    return mapped_column(default=default, server_default=true() if default else false())


def _job_key(**options: Any) -> Any:
    return mapped_column(ForeignKey("jobs.id", ondelete="CASCADE"), **options)


class Base(DeclarativeBase):
    # Named constraints can be altered by a migration on SQLite too.
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "ck": "ck_%(table_name)s_%(constraint_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[dict[Any, Any]] = {
        str: Text,
        int: BigInteger,
        float: Double,
        Json: JSON(none_as_null=True),
        list[Json]: JSON,
        list[str]: JSON,
        JobStatus: Text,
        PlanStatus: Text,
        StopReason: Text,
        DeliveryStatus: Text,
    }


class StoredPolicy(Base):
    __tablename__ = "policy"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)  # there is one row
    rules: Mapped[Json]


class User(Base):
    __tablename__ = "users"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    is_admin: Mapped[bool]
    is_active: Mapped[bool] = _flag(True)
    # Null is the policy's limit.
    max_queued_jobs: Mapped[int | None]
    max_running_devices: Mapped[int | None]
    max_stored_bytes: Mapped[int | None]
    device_seconds: Mapped[float] = _zero()  # of attempts that have ended
    recent_seconds: Mapped[float] = _zero()  # the same, decayed up to `recent_at`
    recent_at: Mapped[float] = _zero()
    created_at: Mapped[float]


class ApiKey(Base):
    __tablename__ = "api_keys"

    id: Mapped[str] = mapped_column(primary_key=True)
    user_id: Mapped[str] = mapped_column(ForeignKey("users.id"))
    name: Mapped[str]
    sha256: Mapped[str] = mapped_column(unique=True)
    created_at: Mapped[float]
    ending: Mapped[str | None]  # its last characters, to tell keys apart
    revoked_at: Mapped[float | None]

    user: Mapped[User] = relationship(lazy="joined", innerjoin=True)


class File(Base):
    __tablename__ = "files"
    __table_args__ = (Index(None, "owner_id", "number"), Index(None, "shared", "number"))

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id"))
    shared: Mapped[bool] = _flag()
    filename: Mapped[str]
    purpose: Mapped[str]
    bytes: Mapped[int]
    sha256: Mapped[str]
    created_at: Mapped[float]

    owner: Mapped[User] = relationship(lazy="joined", innerjoin=True)


class Worker(Base):
    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    hostname: Mapped[str]
    devices: Mapped[list[Json]]
    started_at: Mapped[float]
    alive_until: Mapped[float]
    others_bytes: Mapped[Json | None]  # what other programs hold, by device
    is_draining: Mapped[bool] = _flag()


class MemoryPeak(Base):
    """A job's estimated and real peak memory on a kind of device. It outlives the job."""

    __tablename__ = "memory_peaks"

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    device_name: Mapped[str]
    estimated_bytes: Mapped[int]
    peak_bytes: Mapped[int]
    created_at: Mapped[float]


class Job(Base):
    __tablename__ = "jobs"
    __table_args__ = (
        _one_of("status", JobStatus),
        CheckConstraint("(status = 'running') = (lease_expires_at IS NOT NULL)", name="lease"),
        CheckConstraint("(status = 'failed') = (error IS NOT NULL)", name="error"),
        Index(None, "status", "number"),
        Index(None, "owner_id", "number"),
        Index(None, "owner_id", "status", "number"),
        Index(None, "shared", "number"),
        Index(None, "owner_id", "idempotency_key", unique=True),
    )

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id"))
    shared: Mapped[bool] = _flag()
    idempotency_key: Mapped[str | None]
    name: Mapped[str | None] = mapped_column(index=True)
    status: Mapped[JobStatus]
    priority: Mapped[int]
    spec: Mapped[Json]  # as submitted
    openai: Mapped[Json | None]  # if it came by OpenAI's routes: `model`, `grader` and `alias`
    needs: Mapped[Json | None]  # from the plan, so that a claim reads no plans
    pace: Mapped[Json | None]  # see durations.py
    runs_alone: Mapped[bool] = _flag()  # since it ran out of memory on a shared device
    is_reserving: Mapped[bool] = _flag()
    stop_reason: Mapped[StopReason | None]  # why a running job is to checkpoint and leave
    time_limit_seconds: Mapped[int | None]
    seconds_used: Mapped[float] = _zero()  # by attempts that have ended
    failures: Mapped[int] = _zero()  # since the last checkpoint
    disk_bytes: Mapped[int] = _zero()  # the plan's estimate of the peak of `stored_bytes`
    stored_bytes: Mapped[int] = _zero()
    attempt: Mapped[int] = mapped_column(default=0)  # the fence: only this attempt may write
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
    """A job's metadata again, one row a key, for filtering by index."""

    __tablename__ = "job_labels"
    __table_args__ = (Index(None, "key", "value"),)

    job_id: Mapped[str] = _job_key(primary_key=True)
    key: Mapped[str] = mapped_column(primary_key=True)
    value: Mapped[str]


class PlanRequest(Base):
    """Light work for a worker: a job's plan, a plan alone, a model's modules, or a grading."""

    __tablename__ = "plans"
    __table_args__ = (
        _one_of("status", PlanStatus),
        CheckConstraint("(status = 'running') = (lease_expires_at IS NOT NULL)", name="lease"),
        Index(None, "status", "created_at"),
        Index(None, "owner_id", "started_at"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id"))
    job_id: Mapped[str | None] = _job_key(unique=True)
    stage: Mapped[str]
    status: Mapped[PlanStatus]
    spec: Mapped[Json]
    attempt: Mapped[int] = mapped_column(default=0)
    worker_id: Mapped[str | None]
    lost_attempts: Mapped[int] = mapped_column(default=0)
    lease_expires_at: Mapped[float | None]
    result: Mapped[Json | None]
    prepared_attempt: Mapped[int | None]  # whose folder holds the tokens of `result`
    prepared_bytes: Mapped[int] = _zero()
    # Made from the plans of jobs that have not finished, and to be made again when they have.
    is_provisional: Mapped[bool] = mapped_column(default=False, server_default=false(), index=True)
    error: Mapped[Json | None]
    created_at: Mapped[float]
    started_at: Mapped[float | None]  # of its latest attempt


class Dependency(Base):
    """An earlier job that a plan's spec names. A plan alone holds it only until it is answered."""

    __tablename__ = "dependencies"

    plan_id: Mapped[str] = mapped_column(
        ForeignKey("plans.id", ondelete="CASCADE"), primary_key=True
    )
    param: Mapped[str] = mapped_column(primary_key=True)
    needed_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    # No foreign key: the checkpoint's job cannot go, and pruning checks this.
    checkpoint_id: Mapped[str | None]


class Attempt(Base):
    """One stay of a job on its devices."""

    __tablename__ = "attempts"
    __table_args__ = (Index(None, "ended_at"),)

    job_id: Mapped[str] = _job_key(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    worker_id: Mapped[str]
    devices: Mapped[list[Json]]
    started_at: Mapped[float]
    training_since: Mapped[float | None]  # its first step, from which its time slice runs
    is_borrowing: Mapped[bool] = _flag()
    ended_at: Mapped[float | None]
    outcome: Mapped[str | None]
    made_progress: Mapped[bool] = mapped_column(default=False)  # whether it saved a checkpoint


class Event(Base):
    __tablename__ = "events"
    __table_args__ = (Index(None, "job_id", "number"),)

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    job_id: Mapped[str] = _job_key()
    type: Mapped[str]
    level: Mapped[str]
    message: Mapped[str]
    data: Mapped[Json]
    created_at: Mapped[float]


class Metric(Base):
    __tablename__ = "metrics"

    job_id: Mapped[str] = _job_key(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    values: Mapped[Json]
    created_at: Mapped[float | None]


class Sample(Base):
    """A completion that RL sampled in a step, with its scores."""

    __tablename__ = "samples"

    job_id: Mapped[str] = _job_key(primary_key=True)
    step: Mapped[int] = mapped_column(primary_key=True)
    number: Mapped[int] = mapped_column(primary_key=True)
    rollout: Mapped[Json]


class Checkpoint(Base):
    __tablename__ = "checkpoints"
    __table_args__ = (UniqueConstraint("job_id", "step"),)

    id: Mapped[str] = mapped_column(primary_key=True)
    job_id: Mapped[str] = _job_key()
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

    job_id: Mapped[str] = _job_key(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    path: Mapped[str]
    manifest: Mapped[Json]
    created_at: Mapped[float]


class OpenChat(Base):
    """A request for chat or scores, while its caller waits. Its text is never in SQL."""

    __tablename__ = "open_chats"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"))
    base: Mapped[str]  # the model that has to be loaded, so that a worker which has it goes first
    worker_id: Mapped[str | None]
    refusals: Mapped[Json]  # the error of each worker that had no room
    created_at: Mapped[float]
    wanted_until: Mapped[float]  # renewed by the API that holds the caller's connection


class StoredChatReservation(Base):
    """The memory that a worker's chat process may hold."""

    __tablename__ = "chat_seats"

    worker_id: Mapped[str] = mapped_column(
        ForeignKey("workers.id", ondelete="CASCADE"), primary_key=True
    )
    device: Mapped[str]
    memory_bytes: Mapped[int]
    base: Mapped[str]
    is_leaving: Mapped[bool]  # a job waits for this memory


class Webhook(Base):
    """An endpoint that is told when its owner's jobs end."""

    __tablename__ = "webhooks"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"), index=True)
    url: Mapped[str]
    events: Mapped[list[str]]
    format: Mapped[str]
    secret: Mapped[str]  # not a hash, since it signs
    created_at: Mapped[float]

    owner: Mapped[User] = relationship(lazy="joined", innerjoin=True)


class Delivery(Base):
    """One message to one endpoint."""

    __tablename__ = "deliveries"
    __table_args__ = (
        _one_of("status", DeliveryStatus),
        CheckConstraint("(status = 'pending') = (due_at IS NOT NULL)", name="due"),
        Index(None, "webhook_id", "number"),
    )

    number: Mapped[int] = mapped_column(_Serial, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    webhook_id: Mapped[str] = mapped_column(ForeignKey("webhooks.id", ondelete="CASCADE"))
    job_id: Mapped[str | None] = _job_key(index=True)  # null for a test
    payload: Mapped[Json]
    status: Mapped[DeliveryStatus]
    due_at: Mapped[float | None] = mapped_column(index=True)  # while it is sent, its lease's end
    attempts: Mapped[int] = _zero()  # the fence: only the latest attempt's outcome counts
    failures: Mapped[int] = _zero()  # since it was made, or asked for again
    attempted_at: Mapped[float | None]
    response_status: Mapped[int | None]
    error: Mapped[str | None]
    created_at: Mapped[float] = mapped_column(index=True)


class Feed(Base):
    """How much of a job one of its trackers has been given."""

    __tablename__ = "feeds"

    job_id: Mapped[str] = _job_key(primary_key=True)
    type: Mapped[str] = mapped_column(primary_key=True)
    due_at: Mapped[float | None] = mapped_column(index=True)  # while it is fed, its lease's end
    attempt: Mapped[int] = _zero()  # the fence
    failures: Mapped[int] = _zero()  # in a row
    position: Mapped[Json]  # a tracking.Position
    url: Mapped[str | None]
    path: Mapped[str | None]
    error: Mapped[str | None]
