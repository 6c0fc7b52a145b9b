"""The request and response bodies for users, keys, workers and the queue."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, ConfigDict, Field

from api.schemas.jobs import WaitReason
from core.fixes import propose
from core.spec.base import Record, Section, invalid
from core.spec.hardware import Device
from core.spec.resources import Priority
from core.store.tables import JobStatus

_Count = Annotated[int, Field(ge=0, le=2**62)]
_USER_NAME = r"^[A-Za-z0-9][A-Za-z0-9._@-]{0,63}$"


def _check_name(name: str) -> str:
    if re.fullmatch(_USER_NAME, name):
        return name
    problem = (
        "A user's name has 1 to 64 characters: the letters A to Z in either case, digits and "
        "`._@-`. It starts with a letter or a digit."
    )
    nearest = re.sub(r"[^A-Za-z0-9._@-]+", "-", name).strip("._@-")[:64]
    if nearest:
        problem += " You could use " + propose("name", nearest) + "."
    raise invalid(None, problem)


class Limits(Section):
    """A user's limits."""

    max_queued_jobs: _Count | None = None
    """Jobs that are validating, waiting, queued or paused."""
    max_running_devices: _Count | None = None
    """Devices that their running jobs hold."""
    max_stored_bytes: _Count | None = None
    """Uploads, tokens, checkpoints and artifacts."""


class NewUser(Section):
    """A user to add."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"name": "ada"}]})

    name: Annotated[str, AfterValidator(_check_name)] = Field(
        json_schema_extra={"pattern": _USER_NAME}
    )
    """Up to 64 letters, digits and `._@-`. The whole team sees it in the queue."""
    is_admin: bool = False
    """An admin sees and changes everything."""
    limits: Limits = Limits()
    """The user's own limits. A null limit takes the team's default."""


class UserChange(Section):
    """Changes to a user. Fields that are left out stay as they are."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"limits": {"max_running_devices": 2}}]}
    )

    is_admin: bool = False
    """An admin sees and changes everything."""
    is_active: bool = True
    """False refuses all of the user's keys. Their jobs and files stay, and queued jobs run."""
    limits: Limits = Limits()
    """The user's own limits. Null returns a limit to the team's default."""


class Usage(Record):
    """What a user uses."""

    device_hours: float
    """The device hours that their jobs have ever used, including deleted jobs."""
    recent_device_hours: float
    """The same, with older use counting less. In the queue, the user with less goes first."""
    queued_jobs: int
    """Jobs that are validating, waiting, queued or paused."""
    running_devices: int
    """Devices that their running jobs hold."""
    stored_bytes: int
    """Uploads, tokens, checkpoints and artifacts."""


class UserView(Record):
    """A member of the team."""

    id: str
    """The user's id."""
    object: Literal["user"] = "user"
    """The kind of object."""
    name: str
    """The user's name."""
    is_admin: bool
    """An admin sees and changes everything."""
    is_active: bool
    """Whether the user's keys work."""
    limits: Limits
    """The limits in force, their own or the team's. Null is no limit."""
    usage: Usage
    """What they use."""
    created_at: int
    """When the user was added."""


class NewKey(Section):
    """A key to make."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"name": "laptop"}]})

    name: str = Field("default", min_length=1, max_length=100, pattern=r"^[^\x00-\x1f\x7f]*$")
    """What it is for."""
    user: str = Field("me", min_length=1, max_length=100, pattern=r"^[^\x00]*$")
    """Whose it is, by name or id. Only an admin makes keys for others."""


class KeyView(Record):
    """An API key."""

    id: str
    """The id, which is not secret."""
    object: Literal["key"] = "key"
    """The kind of object."""
    name: str
    """What it is for."""
    user: str
    """Whose it is."""
    ending: str | None
    """The secret's last four characters. Null for some keys that the operator set."""
    created_at: int
    """When it was made."""
    revoked_at: int | None
    """When it stopped working."""


class CreatedKey(KeyView):
    """A new API key."""

    secret: str
    """Send this as `Authorization: Bearer …`. Only its hash is kept: it is never shown again."""


class DeviceView(Device):
    """A worker's device."""

    job_id: str | None
    """The job that has been running on it the longest."""
    job_ids: list[str]
    """All the jobs that are running on it."""
    others_bytes: int
    """The memory that programs outside this worker hold on it."""


class ChatMemory(Record):
    """A chat reservation: the memory that is set aside for a worker's chat process."""

    device: str
    """A GPU's id, or `cpu` for the box's own memory."""
    memory_bytes: int
    """Its estimated peak."""


class WorkerView(Record):
    """A live worker."""

    id: str
    """Its id, new at each start."""
    object: Literal["worker"] = "worker"
    """The kind of object."""
    hostname: str
    """Its host."""
    is_draining: bool
    """Whether it has been drained, and so starts no more jobs."""
    chat: ChatMemory | None
    """The memory that chat holds. Null while no model is loaded for chat."""
    devices: list[DeviceView]
    """Its devices."""
    started_at: int
    """When it started."""


class QueueEntry(Record):
    """An unfinished job, as the whole team may see it."""

    id: str
    """The job's id."""
    object: Literal["queue_entry"] = "queue_entry"
    """The kind of object."""
    owner: str
    """Who submitted it."""
    name: str | None
    """Its name, if the caller may see the job."""
    status: JobStatus
    """Its status."""
    priority: Priority
    """Its priority."""
    devices: int | None
    """How many devices it takes. Null until it is planned."""
    memory_bytes: int | None
    """Its estimated memory on each device."""
    position: int | None
    """Its position among the queued jobs, from 1."""
    reason: WaitReason | None
    """Why it waits. Null while it runs."""
    estimated_start: int | None
    """When it would start if no new job arrived. Null if it runs, or if that cannot be known."""
    estimated_yield: int | None = None
    """When a running job will save a checkpoint and give its devices to a waiting one, if the queue
    stays as it is. Null if no waiting job will ask it to."""
    estimated_seconds: int | None
    """How long it will still hold its devices."""
    created_at: int
    """When it was submitted."""
