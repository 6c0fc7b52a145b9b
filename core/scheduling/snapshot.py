"""The scheduler's input, `Snapshot`, and its output, `Decision`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from core.settings import Policy
from core.spec.hardware import Device, DeviceNeeds

DeviceId = tuple[str, str]  # a worker's id and its device's
YieldReason = Literal["priority", "time_slice", "reservation"]
WaitReason = Literal[
    "starting",
    "making_room",
    "devices_busy",
    "behind_others",
    "device_limit",
    "other_programs",
    "draining",
    "no_device",
]


@dataclass(frozen=True)
class WorkerDevice:
    worker: str
    device: Device
    others_bytes: int = 0  # memory in use by programs outside Tunery
    is_draining: bool = False

    @property
    def device_id(self) -> DeviceId:
        return self.worker, self.device.id


@dataclass(frozen=True)
class Demand:
    """What the scheduler knows of a job."""

    job_id: str
    owner: str
    priority: int
    number: int  # rises with the time of submission
    needs: DeviceNeeds
    seconds: float  # an estimate of the time that it still needs on its devices
    runs_alone: bool = False
    is_reserving: bool = False  # devices have been held for it, so it keeps its turn
    host_bytes: int = 0  # the most host memory that it may use


@dataclass(frozen=True)
class Running:
    job: Demand
    device_ids: tuple[DeviceId, ...]
    training_since: float | None = None  # None until this attempt has done a step
    can_yield: bool = True  # False once its last step is done
    is_leaving: bool = False
    is_borrowing: bool = False  # it runs on devices that are reserved for another job


@dataclass(frozen=True)
class ChatReservation:
    """The memory that a worker's chat process holds."""

    device: str  # a GPU's id, or HOST
    memory_bytes: int


@dataclass(frozen=True)
class Snapshot:
    now: float
    offered_devices: Sequence[WorkerDevice]
    waiting: Sequence[Demand]
    running: Sequence[Running] = ()
    usage: Mapping[str, float] = field(default_factory=dict)  # decayed device-seconds, by owner
    device_limits: Mapping[str, int] = field(default_factory=dict)
    policy: Policy = field(default_factory=Policy)
    chat_reservations: Mapping[str, ChatReservation] = field(default_factory=dict)  # by worker


@dataclass
class Decision:
    starts: dict[str, tuple[DeviceId, ...]] = field(default_factory=dict)
    # the jobs in `starts` that use reserved devices
    borrowing: set[str] = field(default_factory=set)
    after_chat: set[str] = field(default_factory=set)  # those that wait for chat to unload
    stops: dict[str, YieldReason] = field(default_factory=dict)
    # The seconds until a running job is asked to yield, if the queue stays as it is.
    yields_in: dict[str, float] = field(default_factory=dict)
    reserving: set[str] = field(default_factory=set)  # jobs that now begin to reserve devices
    reasons: dict[str, WaitReason] = field(default_factory=dict)  # for each waiting job, in order


def decayed(seconds: float, age: float, policy: Policy) -> float:
    """Returns what `seconds` of device time count for in fair share, `age` seconds later."""
    return seconds * 0.5 ** (max(age, 0) / policy.half_life_seconds)


def accrued(seconds: float, policy: Policy) -> float:
    """Returns the decayed usage from having held one device for the last `seconds`."""
    mean_life = policy.half_life_seconds / math.log(2)
    return mean_life - decayed(mean_life, seconds, policy)
