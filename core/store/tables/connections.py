"""The table of users' own processes that serve their jobs' graders and environments."""

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from core.store.tables.base import Base, Json, Serial


class ClientConnection(Base):
    """A user's process that serves handlers for some of that user's jobs."""

    __tablename__ = "client_connections"

    number: Mapped[int] = mapped_column(Serial, primary_key=True)
    id: Mapped[str] = mapped_column(unique=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"))
    job_ids: Mapped[list[str]]
    handlers: Mapped[Json]  # the SHA-256 of each one's source, by its name
    alive_until: Mapped[float]  # renewed while the process asks for calls
