"""The tables of aliases and their history."""

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column, relationship

from core.store.tables.base import Base
from core.store.tables.jobs import Job
from core.store.tables.team import User


class _Target:
    """The columns that say which model is meant: a job's result, or else its checkpoint."""

    job_id: Mapped[str]
    checkpoint_id: Mapped[str | None]
    step: Mapped[int | None]  # the checkpoint's

    @property
    def model(self) -> str:
        return self.checkpoint_id or self.job_id


class Alias(_Target, Base):
    """A stable name for a job or a checkpoint. Its target is that of its latest version."""

    __tablename__ = "aliases"

    name: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id"))
    job_id: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
    version: Mapped[int]
    created_at: Mapped[float]
    updated_at: Mapped[float]

    owner: Mapped[User] = relationship(lazy="joined", innerjoin=True)
    job: Mapped[Job] = relationship()


class AliasVersion(_Target, Base):
    """What an alias pointed at from one change to the next. That may since have been deleted."""

    __tablename__ = "alias_versions"

    name: Mapped[str] = mapped_column(
        ForeignKey("aliases.name", ondelete="CASCADE"), primary_key=True
    )
    version: Mapped[int] = mapped_column(primary_key=True)
    restores: Mapped[int | None]  # for a rollback, the version that it went back to
    set_by: Mapped[str]  # a user's name, which outlives the user
    created_at: Mapped[float]
