"""The devices during one pass of the scheduler: who is on each, and what is promised."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from core.scheduling.snapshot import Demand, Running, WaitReason, WorkerDevice

# Estimates can be a tenth too low. Alone that costs a job a retry; shared, it costs the others too.
SHARING_MARGIN = 1.15


@dataclass(eq=False)
class DeviceState:
    offered: WorkerDevice
    most_jobs: int
    tenants: list[Running] = field(default_factory=list)
    promised: list[Demand] | None = None  # who will be here once its reservation is met
    can_lend: bool = False

    @property
    def memory_bytes(self) -> int:
        return self.offered.device.memory_bytes - self.offered.others_bytes

    def suits(self, job: Demand) -> bool:
        return job.needs.met_by(self.offered.device) and job.needs.memory_bytes <= self.memory_bytes

    def holds(self, job: Demand, beside: list[Demand]) -> bool:
        """For a job that it suits. A job on several devices runs at the pace of its slowest."""
        jobs = [job, *beside]
        return not beside or (
            len(jobs) <= self.most_jobs
            and not any(each.runs_alone or each.needs.count > 1 for each in jobs)
            and sum(each.needs.memory_bytes for each in jobs) * SHARING_MARGIN <= self.memory_bytes
        )

    def is_free_for(self, job: Demand) -> bool:
        return self.holds(job, [tenant.job for tenant in self.tenants]) and self.suits(job)

    def is_promised_against(self, job: Demand) -> bool:
        return self.promised is not None and not self.holds(job, self.promised)

    def in_the_way_of(self, job: Demand, first_to_go: list[Running]) -> list[Running]:
        """The fewest tenants that must leave. Those that would be the last to go are spared."""
        staying: list[Demand] = []
        blockers = []
        for tenant in reversed(first_to_go):
            if self.holds(job, [*staying, tenant.job]):
                staying.append(tenant.job)
            else:
                blockers.append(tenant)
        return blockers


def by_worker(device_states: Iterable[DeviceState]) -> list[list[DeviceState]]:
    groups = defaultdict(list)
    for state in device_states:
        groups[state.offered.worker].append(state)
    return list(groups.values())


class Obstacles:
    """Why a job could not start even if no other job existed."""

    _MEMORY: dict[WaitReason, Callable[[WorkerDevice], int]] = {
        "no_device": lambda offered: offered.device.memory_bytes,
        "draining": lambda offered: -1 if offered.is_draining else offered.device.memory_bytes,
        "other_programs": lambda offered: (
            -1 if offered.is_draining else offered.device.memory_bytes - offered.others_bytes
        ),
    }

    def __init__(self, offered_devices: Iterable[WorkerDevice]) -> None:
        self._offered = list(offered_devices)
        self._largest: dict[object, list[tuple[WaitReason, int]]] = {}

    def to(self, job: Demand) -> WaitReason | None:
        kind = kind_of(job)
        if kind not in self._largest:
            self._largest[kind] = [(why, self._most(job, of)) for why, of in self._MEMORY.items()]
        return next(
            (why for why, most in self._largest[kind] if job.needs.memory_bytes > most), None
        )

    def _most(self, job: Demand, memory_of: Callable[[WorkerDevice], int]) -> int:
        """The most memory that enough devices of one worker each have."""
        any_size, count = job.needs.model_copy(update={"memory_bytes": 0}), job.needs.count
        sizes = defaultdict(list)
        for offered in self._offered:
            if any_size.met_by(offered.device):
                sizes[offered.worker].append(memory_of(offered))
        return max((sorted(s)[-count] for s in sizes.values() if len(s) >= count), default=-1)


def kind_of(job: Demand) -> tuple[object, ...]:
    """All that a job asks of devices, but for memory."""
    needs = job.needs
    return needs.kind, needs.count, needs.capability, needs.flash_attention, job.runs_alone
