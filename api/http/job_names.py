"""Resolves the job in a route's path, which is given by its id or by an alias."""

from dataclasses import dataclass

from core.errors import TuneryError
from core.service import Service
from core.store import aliases
from core.store.database import Transaction
from core.store.tables import User


@dataclass(frozen=True)
class JobName:
    """The job that a path names. An alias may name one of its checkpoints."""

    job_id: str
    alias: str | None = None
    checkpoint_id: str | None = None
    step: int | None = None

    def refuse_checkpoint(self, what: str, fix: str) -> None:
        """Raises if a checkpoint is named, since `what` belongs to other weights of its job."""
        if self.checkpoint_id:
            raise TuneryError(
                f"{self.alias} points at step {self.step} of {self.job_id}, and {what} is not "
                f"that checkpoint's. {fix}, or name the job by its id.",
                code="conflict",
            )


def look_up(service: Service, user: User, name: str) -> JobName:
    with service.database.read() as tx:
        return look_up_in(tx, user, name)


def look_up_in(tx: Transaction, user: User, name: str) -> JobName:
    """Returns the job behind an alias. Any other name is taken for an id."""
    alias = aliases.usable(tx, user, name)
    return JobName(alias.job_id, name, alias.checkpoint_id, alias.step) if alias else JobName(name)
