"""The table of users' Hugging Face tokens."""

from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from core.store.tables.base import Base


class HubToken(Base):
    __tablename__ = "hub_tokens"

    user_id: Mapped[str] = mapped_column(
        ForeignKey("users.id", ondelete="CASCADE"), primary_key=True
    )
    encrypted: Mapped[str]
    created_at: Mapped[float]
