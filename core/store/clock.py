"""Detects a jump in the database's clock, which would make healthy leases look expired."""

import time

from sqlalchemy import select

from core.store.database import Transaction
from core.store.tables import Attempt


class ClockWatch:
    """Compares the database's time with this process's monotonic clock, at each reading."""

    def __init__(self, lease_seconds: float) -> None:
        self._lease_seconds = lease_seconds
        self._offset: float | None = None
        self._steady_from = 0.0

    def step(self, now: float) -> float:
        """Returns how many seconds the clock has jumped since the last reading, or 0."""
        offset, last = now - time.monotonic(), self._offset
        self._offset = offset
        if last is None or abs(offset - last) < self._lease_seconds / 2:
            return 0
        self._steady_from = time.monotonic() + self._lease_seconds
        return offset - last

    @property
    def is_steady(self) -> bool:
        """False for one lease period after a jump, while live workers renew their leases."""
        return time.monotonic() >= self._steady_from


def shift_attempts(tx: Transaction, worker_id: str, seconds: float) -> None:
    """Shifts the start times of a worker's running jobs, so that a clock jump is not charged."""
    for attempt in tx.scalars(select(Attempt).filter_by(ended_at=None, worker_id=worker_id)):
        attempt.started_at = min(attempt.started_at + seconds, tx.now)
        if attempt.training_since:
            attempt.training_since = min(attempt.training_since + seconds, tx.now)
