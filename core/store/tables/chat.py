"""The tables of chat: open requests, and the memory that chat processes hold."""

from sqlalchemy import (
    ForeignKey,
)
from sqlalchemy.orm import Mapped, mapped_column

from core.store.tables.base import Base, Json


class OpenChat(Base):
    """A request for chat or scores whose caller is waiting. Its text is never stored in SQL."""

    __tablename__ = "open_chats"

    id: Mapped[str] = mapped_column(primary_key=True)
    owner_id: Mapped[str] = mapped_column(ForeignKey("users.id", ondelete="CASCADE"))
    base: Mapped[str]  # the model that has to be loaded, so that a worker which has it goes first
    worker_id: Mapped[str | None]
    refusals: Mapped[Json]  # the error from each worker that lacked the memory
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
