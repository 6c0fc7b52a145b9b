"""A device, as workers describe it and as plans and the scheduler judge it."""

from typing import Literal

from core.spec.base import Record


class Device(Record):
    """One GPU, or one slot of a worker's CPU."""

    id: str
    """The GPU's UUID; or `cpu`, and `cpu-1` and so on for further slots."""
    worker: str | None = None
    """The id of the worker that has it."""
    kind: Literal["cpu", "cuda"]
    """The kind of device."""
    name: str
    """The maker's name for it."""
    memory_bytes: int
    """All of a GPU's memory, or a slot's equal part of the box's."""
    host_memory_bytes: int | None = None
    """For a GPU, the memory of its box."""
    capability: float = 0.0
    """A GPU's CUDA compute capability."""
    fast_bfloat16: bool = False
    """Whether it has bfloat16 instructions."""
    flash_attention: bool = False
    """Whether FlashAttention 2 is installed and runs on it."""


class DeviceNeeds(Record):
    """What a device must have to run a planned job."""

    kind: Literal["cpu", "cuda"]
    """The kind of device."""
    memory_bytes: int
    """The estimated peak memory on each."""
    count: int = 1
    """How many such devices, all of one worker."""
    capability: float = 0.0
    """The lowest CUDA compute capability."""
    flash_attention: bool = False
    """Whether FlashAttention 2 is needed."""

    def met_by(self, device: Device) -> bool:
        return (
            device.kind == self.kind
            and device.memory_bytes >= self.memory_bytes
            and device.capability >= self.capability
            and (device.flash_attention or not self.flash_attention)
        )
