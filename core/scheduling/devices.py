"""The state of each device in one scheduling pass: the jobs on it, and who has reserved it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from core.scheduling.snapshot import Demand, Running, WaitReason, WorkerDevice

# Memory estimates can be 10% too low. That costs a job a retry when it has the device to itself,
# but on a shared device it harms the other jobs too.
SHARING_MARGIN = 1.15


@dataclass(eq=False)
class DeviceState:
    """One device during a scheduling pass. Its `tenants` are the jobs that run on it."""

    offered: WorkerDevice
    most_jobs: int
    tenants: list[Running] = field(default_factory=list)
    promised: list[Demand] | None = None  # if it is reserved, the jobs that will then run here
    can_lend: bool = False

    @property
    def memory_bytes(self) -> int:
        return self.offered.device.memory_bytes - self.offered.others_bytes

    def suits(self, job: Demand) -> bool:
        """Returns whether the job could run on this device if it were empty."""
        return job.needs.met_by(self.offered.device) and job.needs.memory_bytes <= self.memory_bytes

    def holds(self, job: Demand, beside: list[Demand]) -> bool:
        """Returns whether a job that suits this device can share it with the jobs in `beside`.

        A job on several devices never shares, because it runs at the pace of its slowest device.
        """
        jobs = [job, *beside]
        return not beside or (
            len(jobs) <= self.most_jobs
            and not any(each.runs_alone or each.needs.count > 1 for each in jobs)
            and sum(each.needs.memory_bytes for each in jobs) * SHARING_MARGIN <= self.memory_bytes
        )

    def is_free_for(self, job: Demand) -> bool:
        return self.holds(job, [tenant.job for tenant in self.tenants]) and self.suits(job)

    def is_promised_against(self, job: Demand) -> bool:
        """Returns whether this device is reserved for jobs that `job` cannot share it with."""
        return self.promised is not None and not self.holds(job, self.promised)

    def in_the_way_of(self, job: Demand, first_to_go: list[Running]) -> list[Running]:
        """Returns the fewest tenants that must leave for `job` to fit.

        Tenants late in `first_to_go` are kept in preference to earlier ones.
        """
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
    """Finds why a job could not start even if no other job existed."""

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
        """Returns the most memory per device that one worker could give the job, or -1 if none
        can."""
        any_size, count = job.needs.model_copy(update={"memory_bytes": 0}), job.needs.count
        sizes = defaultdict(list)
        for offered in self._offered:
            if any_size.met_by(offered.device):
                sizes[offered.worker].append(memory_of(offered))
        return max((sorted(s)[-count] for s in sizes.values() if len(s) >= count), default=-1)


def kind_of(job: Demand) -> tuple[object, ...]:
    """Returns everything but memory that a job needs of its devices, as a key for grouping jobs."""
    needs = job.needs
    return needs.kind, needs.count, needs.capability, needs.flash_attention, job.runs_alone
