"""Requests for plans, as their list shows them."""

from typing import Literal

from api.schemas.jobs import Error
from core.spec.base import Record


class PlanEntry(Record):
    """A request for a plan, a model's modules or a grader trial."""

    id: str
    """Give this to `GET /v1/plans/{id}` for the result."""
    object: Literal["plan"] = "plan"
    """The kind of object."""
    kind: Literal["plan", "modules", "grade"]
    """What was asked for."""
    owner: str
    """Who asked."""
    job_id: str | None
    """The job that it plans. Null if it was requested without a job."""
    model: str | None
    """The model that it names. Null for a grader trial."""
    status: Literal["pending", "running", "succeeded", "failed", "cancelled"]
    """`pending` until a worker takes it."""
    error: Error | None
    """Why it failed."""
    created_at: int
    """When it was asked for."""
    started_at: int | None
    """When a worker last took it."""
