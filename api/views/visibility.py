"""Whether the caller may see a job, for queries that are built once and run often.

Building a query costs SQLAlchemy more than running it costs the database.
"""

from typing import Any

from sqlalchemy import Boolean, bindparam, select

from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.tables import Job, JobStatus, User

_A_MEMBER = User(id=bindparam("caller_id"), is_admin=False)
IS_VISIBLE = bindparam("caller_is_admin", type_=Boolean) | visible_to(_A_MEMBER, Job)
_STATUS = select(Job.status).where(Job.id == bindparam("job_id"), IS_VISIBLE)


def as_caller(user: User, **others: Any) -> dict[str, Any]:
    """Returns the parameters of a query that uses `IS_VISIBLE`."""
    return {"caller_id": user.id, "caller_is_admin": user.is_admin, **others}


def visible_status(tx: Transaction, user: User, job_id: str) -> JobStatus | None:
    """Returns a job's status, or None if the user can see no such job."""
    return tx.connection().scalar(_STATUS, as_caller(user, job_id=job_id))
