"""Devices, as workers describe them, and what a planned job needs of them."""

from typing import Literal

from core.spec.base import Record


class Device(Record):
    """One GPU, or one slot of a worker's CPU."""

    id: str
    """The UUID of the GPU or MIG instance; or `cpu`, and `cpu-1` and so on for further slots."""
    worker: str | None = None
    """The id of the worker that has it."""
    kind: Literal["cpu", "cuda"]
    """The kind of device."""
    name: str
    """The manufacturer's name for it."""
    memory_bytes: int
    """All of a GPU's memory, or a CPU slot's equal share of the machine's."""
    host_memory_bytes: int | None = None
    """For a GPU, the CPU memory of its machine."""
    unified_memory: bool = False
    """Whether the GPU shares the machine's memory. If so, that is divided between `memory_bytes`
    and `host_memory_bytes`."""
    capability: float = 0.0
    """A GPU's CUDA compute capability."""
    fast_bfloat16: bool = False
    """Whether it has bfloat16 instructions."""
    flash_attention: bool = False
    """Whether FlashAttention 2 is installed and runs on it."""

    @property
    def works_with_others(self) -> bool:
        """Whether it can be one of a job's several devices. MIG instances cannot communicate."""
        return not self.id.startswith("MIG-")


class MeasuredPeak(Record):
    """What a past job was estimated to need on a kind of device, and what it took."""

    device_name: str
    """The manufacturer's name for the device."""
    estimated_bytes: int
    """The estimate, before any correction."""
    peak_bytes: int
    """The most memory that any of the job's stages used."""


class DeviceNeeds(Record):
    """What a device must have to run a planned job."""

    kind: Literal["cpu", "cuda"]
    """The kind of device."""
    memory_bytes: int
    """The estimated peak memory on each device."""
    uncorrected_memory_bytes: int | None = None
    """That estimate before the peaks of earlier jobs corrected it. Null in older plans."""
    count: int = 1
    """How many such devices. They must all belong to one worker."""
    capability: float = 0.0
    """The lowest CUDA compute capability."""
    flash_attention: bool = False
    """Whether FlashAttention 2 is needed."""

    def met_by(self, device: Device) -> bool:
        """Whether the job can run on this device."""
        return (
            device.kind == self.kind
            and device.memory_bytes >= self.memory_bytes
            and device.capability >= self.capability
            and (device.flash_attention or not self.flash_attention)
            and (device.works_with_others or self.count == 1)
        )
