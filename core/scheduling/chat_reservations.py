"""Finds memory for a worker's chat process, on one of its GPUs or in host memory.

Chat uses only memory that jobs leave free, and gives it back when a job needs it.
"""

from collections.abc import Mapping, Sequence

from core.protocol.chat import HOST
from core.scheduling.devices import SHARING_MARGIN, DeviceState
from core.scheduling.snapshot import ChatReservation, Demand


def has_memory_for(
    reservation: ChatReservation,
    device_states: Sequence[DeviceState],
    newcomer: Demand | None = None,
) -> bool:
    """Returns whether the chat reservation fits beside the jobs on one worker's devices.

    `newcomer` is a job that would start on the reserved device, and is counted too.
    """
    is_host = reservation.device == HOST
    there = [
        state for state in device_states if is_host or state.offered.device.id == reservation.device
    ]
    jobs = list({t.job.job_id: t.job for state in there for t in state.tenants}.values())
    jobs += [newcomer] if newcomer else []
    if is_host:
        memory, taken = _host_memory(device_states), sum(job.host_bytes for job in jobs)
    else:
        [state] = there
        shares = state.most_jobs > 1 and not any(j.runs_alone or j.needs.count > 1 for j in jobs)
        if state.offered.is_draining or (jobs and not shares):
            return False
        memory, taken = state.memory_bytes, sum(job.needs.memory_bytes for job in jobs)
    return (taken + reservation.memory_bytes) * (SHARING_MARGIN if jobs else 1) <= memory


def best_reservation(
    memory_bytes: Mapping[str, int], device_states: Sequence[DeviceState], present: str | None
) -> ChatReservation | None:
    """Returns the best chat reservation that fits, or None.

    `memory_bytes` is what chat needs on each device. GPUs come before the CPU: first `present`,
    where the model is already loaded, and then the one that jobs want least.
    """

    def cost(state: DeviceState) -> tuple[bool, bool, int, int]:
        is_elsewhere = state.offered.device.id != present
        return is_elsewhere, state.promised is not None, len(state.tenants), state.memory_bytes

    gpus = sorted(
        (state for state in device_states if state.offered.device.kind == "cuda"), key=cost
    )
    devices = [*(state.offered.device.id for state in gpus), HOST]
    chat_reservations = [
        ChatReservation(device, memory_bytes[device])
        for device in devices
        if device in memory_bytes
    ]
    return next(
        (
            reservation
            for reservation in chat_reservations
            if has_memory_for(reservation, device_states)
        ),
        None,
    )


def _host_memory(device_states: Sequence[DeviceState]) -> int:
    slots = sum(state.memory_bytes for state in device_states if state.offered.device.kind == "cpu")
    return slots or min(state.offered.device.host_memory_bytes or 0 for state in device_states)
