"""Which job runs next, and where. A pure function of the queue and the free devices."""

from collections.abc import Iterable
from dataclasses import dataclass

from core.spec.hardware import Device, DeviceNeeds


@dataclass(frozen=True)
class Waiting:
    job_id: str
    priority: int
    number: int  # rises with the time of submission
    needs: DeviceNeeds


def choose(queue: Iterable[Waiting], free: list[Device]) -> tuple[Waiting, Device] | None:
    """By priority, then age; on the smallest device that holds it, to leave room for large jobs."""
    for job in sorted(queue, key=lambda job: (-job.priority, job.number)):
        if fitting := [device for device in free if job.needs.met_by(device)]:
            return job, min(fitting, key=lambda device: device.memory_bytes)
    return None
