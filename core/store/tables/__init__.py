"""The SQL tables. `migrations/` builds them, and a test shows that the two agree.

Times are Unix seconds, since SQLite drops time zones. Paths are relative to TUNERY_HOME.
"""

from core.store.tables.aliases import Alias, AliasVersion
from core.store.tables.base import (
    Base,
    DeliveryStatus,
    JobStatus,
    Json,
    PlanStatus,
    StopReason,
    new_id,
)
from core.store.tables.chat import OpenChat, StoredChatReservation
from core.store.tables.connections import ClientConnection
from core.store.tables.hub_tokens import HubToken
from core.store.tables.jobs import (
    Artifact,
    Attempt,
    Checkpoint,
    Dependency,
    Event,
    Job,
    JobLabel,
    Metric,
    PlanRequest,
    Sample,
)
from core.store.tables.notices import Delivery, Feed, Webhook
from core.store.tables.sweeps import Sweep, SweepStatus, Trial
from core.store.tables.team import ApiKey, File, MemoryPeak, StoredPolicy, User, Worker

__all__ = [
    "Alias",
    "AliasVersion",
    "ApiKey",
    "Artifact",
    "Attempt",
    "Base",
    "Checkpoint",
    "ClientConnection",
    "Delivery",
    "DeliveryStatus",
    "Dependency",
    "Event",
    "Feed",
    "File",
    "HubToken",
    "Job",
    "JobLabel",
    "JobStatus",
    "Json",
    "MemoryPeak",
    "Metric",
    "OpenChat",
    "PlanRequest",
    "PlanStatus",
    "Sample",
    "StopReason",
    "StoredChatReservation",
    "StoredPolicy",
    "Sweep",
    "SweepStatus",
    "Trial",
    "User",
    "Webhook",
    "Worker",
    "new_id",
]
