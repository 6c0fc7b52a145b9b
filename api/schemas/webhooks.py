"""Webhooks, as the API takes and shows them."""

from typing import Any, Literal, get_args

from pydantic import ConfigDict, Field

from core.spec.base import Record, Section
from core.store.tables import DeliveryStatus

EventType = Literal["job.succeeded", "job.failed", "job.cancelled"]
Format = Literal["tunery", "openai"]


class NewWebhook(Section):
    """An endpoint to notify when one of the caller's jobs ends."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"url": "https://hooks.example.com/tunery"}]}
    )

    url: str = Field(min_length=1, max_length=2000)
    """Where to post. Its host must be in the operator's `TUNERY_WEBHOOK_HOSTS`."""
    events: list[EventType] = Field(list(get_args(EventType)), min_length=1)
    """The events to send."""
    format: Format = "tunery"
    """`openai` sends OpenAI's `fine_tuning.job.*` events, which hold only the job's id."""


class WebhookView(Record):
    """An endpoint."""

    id: str
    """Its id."""
    object: Literal["webhook"] = "webhook"
    """The kind of object."""
    owner: str
    """The user whose jobs it is notified of."""
    url: str
    """Where messages go."""
    events: list[EventType]
    """The events that it is sent."""
    format: Format
    """The shape of its messages."""
    created_at: int
    """When it was registered."""


class CreatedWebhook(WebhookView):
    """A new endpoint."""

    secret: str
    """Verifies its messages, with any Standard Webhooks library. It is not shown again."""


class DeliveryView(Record):
    """One message to an endpoint."""

    id: str
    """The `webhook-id` header of each attempt."""
    object: Literal["delivery"] = "delivery"
    """The kind of object."""
    job_id: str | None
    """The job that ended. Null for a test."""
    payload: dict[str, Any]
    """The body."""
    status: DeliveryStatus
    """`delivered` after a 2xx response; `failed` when no further attempt will be made."""
    attempts: int
    """How many times it has been sent."""
    last_attempt_at: int | None
    """When it was last sent."""
    last_response_status: int | None
    """The HTTP status of the last attempt's response, if there was one."""
    last_error: str | None
    """Why the last attempt failed."""
    next_attempt_at: int | None
    """When it is sent next, while it is `pending`."""
    created_at: int
    """When it was made."""
