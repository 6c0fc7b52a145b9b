"""Space for a worker's chat process: on one of its GPUs, or in its box's own memory.

Chat takes only what jobs leave, and a job that needs its memory has it leave.
"""

from collections.abc import Mapping, Sequence

from core.protocol.chat import HOST
from core.scheduling.devices import SHARING_MARGIN, DeviceState
from core.scheduling.snapshot import ChatReservation, Demand


def has_room(
    seat: ChatReservation, rooms: Sequence[DeviceState], newcomer: Demand | None = None
) -> bool:
    """`rooms` are all of one worker's. `newcomer` is a job that would start where the seat is."""
    is_host = seat.device == HOST
    there = [room for room in rooms if is_host or room.card.device.id == seat.device]
    jobs = list({t.job.job_id: t.job for room in there for t in room.tenants}.values())
    jobs += [newcomer] if newcomer else []
    if is_host:
        memory, taken = _host_memory(rooms), sum(job.host_bytes for job in jobs)
    else:
        [room] = there
        shares = room.most_jobs > 1 and not any(j.runs_alone or j.needs.count > 1 for j in jobs)
        if room.card.is_draining or (jobs and not shares):
            return False
        memory, taken = room.memory_bytes, sum(job.needs.memory_bytes for job in jobs)
    return (taken + seat.memory_bytes) * (SHARING_MARGIN if jobs else 1) <= memory


def best_seat(
    memory_bytes: Mapping[str, int], rooms: Sequence[DeviceState], present: str | None
) -> ChatReservation | None:
    """A GPU before the CPU; the one where the model is loaded; then the least wanted by jobs."""

    def cost(room: DeviceState) -> tuple[bool, bool, int, int]:
        is_elsewhere = room.card.device.id != present
        return is_elsewhere, room.promised is not None, len(room.tenants), room.memory_bytes

    gpus = sorted((room for room in rooms if room.card.device.kind == "cuda"), key=cost)
    devices = [*(room.card.device.id for room in gpus), HOST]
    seats = [
        ChatReservation(device, memory_bytes[device])
        for device in devices
        if device in memory_bytes
    ]
    return next((seat for seat in seats if has_room(seat, rooms)), None)


def _host_memory(rooms: Sequence[DeviceState]) -> int:
    slots = sum(room.memory_bytes for room in rooms if room.card.device.kind == "cpu")
    return slots or min(room.card.device.host_memory_bytes or 0 for room in rooms)
