"""Leases on jobs and plans. The attempt number is a fencing token: a stale holder cannot write."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from sqlalchemy import ColumnElement, select, update

from core.store.database import Transaction
from core.store.tables import Job, PlanRequest

Leased = TypeVar("Leased", Job, PlanRequest)


class LeaseLost(Exception):
    """The work was cancelled, deleted or given to another attempt."""


@dataclass(frozen=True)
class Lease(Generic[Leased]):
    table: type[Leased]
    id: str
    attempt: int

    def row(self, tx: Transaction) -> Leased:
        """Returns the leased row for changing in this transaction, or raises `LeaseLost`."""
        row = tx.scalar(select(self.table).where(self._is_held()))
        if row is None:
            raise LeaseLost
        return row

    def is_held(self, tx: Transaction) -> bool:
        return tx.scalar(select(self.table.id).where(self._is_held())) is not None

    def renew(self, tx: Transaction, seconds: float) -> None:
        tx.execute(
            update(self.table).where(self._is_held()).values(lease_expires_at=tx.now + seconds)
        )

    def _is_held(self) -> ColumnElement[bool]:
        table = self.table
        return (table.id == self.id) & (table.attempt == self.attempt) & (table.status == "running")
