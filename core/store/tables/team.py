"""The tables of the team: its rules, users, keys, files and workers."""

from sqlalchemy import (
    ForeignKey,
    Index,
)
from sqlalchemy.orm import Mapped, mapped_column, relationship

from core.store.tables.base import Base, Json, Serial, flag, zero


class StoredPolicy(Base):
    __tablename__ = "policy"

    id: Mapped[int] = mapped_column(primary_key=True, autoincrement=False)  # there is one row
    rules: Mapped[Json]


class User(Base):
    __tablename__ = "users"

    id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(unique=True)
    is_admin: Mapped[bool]
    is_active: Mapped[bool] = flag(True)
    # Where a limit is null, the policy's limit applies.
    max_queued_jobs: Mapped[int | None]
    max_running_devices: Mapped[int | None]
    max_stored_bytes: Mapped[int | None]
    device_seconds: Mapped[float] = zero()  # of attempts that have ended
    recent_seconds: Mapped[float] = zero()  # the same, decayed up to `recent_at`
    recent_at: Mapped[float] = zero()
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

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id"))
    shared: Mapped[bool] = flag()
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
    others_bytes: Mapped[Json | None]  # memory in use by other programs, by device
    is_draining: Mapped[bool] = flag()


class MemoryPeak(Base):
    """A job's estimated and real peak memory on a kind of device. It outlives the job."""

    __tablename__ = "memory_peaks"

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    device_name: Mapped[str]
    estimated_bytes: Mapped[int]
    peak_bytes: Mapped[int]
    created_at: Mapped[float]
