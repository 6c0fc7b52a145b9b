"""Reads this box's GPUs from NVIDIA's management library (NVML), which does not start CUDA."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psutil
import pynvml

from core.errors import TuneryError
from core.spec.hardware import Device

# These GPUs have no memory of their own, and NVML reports none. Only the name tells them from a GPU
# whose memory NVML cannot read.
_UNIFIED_MEMORY_NAMES = re.compile(r"\b(GB10|Thor|Orin|Spark)\b")
# The share of unified memory that is left to the system and to the jobs' own processes.
_HOST_SHARE = 1 / 8


@dataclass
class PhysicalGpu:
    """A physical GPU. It gives one device, one per MIG instance, or none and a `problem`."""

    number: int  # as nvidia-smi shows it
    uuid: str = ""
    name: str = "unknown"
    devices: list[Device] = field(default_factory=list)
    problem: str | None = None


@contextmanager
def session() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def find_physical_gpus(host_memory_bytes: int) -> list[PhysicalGpu]:
    try:
        with session():
            return [_physical_gpu(n, host_memory_bytes) for n in range(pynvml.nvmlDeviceGetCount())]
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
        return []
    except pynvml.NVMLError as error:
        raise TuneryError(
            f"NVIDIA's driver does not answer ({error}). Fix it, or pass --devices cpu.",
            code="invalid_setting",
        ) from error


def driver_versions() -> tuple[str, int]:
    """Returns the driver's version, and the newest CUDA that it serves: 12040 for 12.4."""
    with session():
        return pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlSystemGetCudaDriverVersion()


def used_bytes(handle: Any, gpu: Device) -> int:
    """Returns how much of the device's memory all programs hold."""
    if gpu.unified_memory:
        return max(gpu.memory_bytes - psutil.virtual_memory().available, 0)
    # Version 1 of this call includes the driver's own memory, which the plan already allows for.
    return int(pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used)


def bytes_by_process(handle: Any) -> dict[int, int]:
    """Returns what each process holds on the device. Under MIG, NVML may not let us see them."""
    with suppress(pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
        processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        return {process.pid: process.usedGpuMemory or 0 for process in processes}
    return {}


def _physical_gpu(number: int, host_memory_bytes: int) -> PhysicalGpu:
    physical = PhysicalGpu(number)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(number)
        physical.uuid, physical.name = (
            pynvml.nvmlDeviceGetUUID(handle),
            pynvml.nvmlDeviceGetName(handle),
        )
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        parts = _mig_instances(handle) if _is_mig(handle) else [handle]
        physical.devices = [_device(part, major, minor, host_memory_bytes) for part in parts]
    except pynvml.NVMLError as error:
        physical.problem = f"NVML cannot report it or its memory ({error})"
    else:
        physical.problem = None if parts else "it is in MIG mode, and no instance is visible"
    return physical


def _is_mig(handle: Any) -> bool:
    with suppress(pynvml.NVMLError):  # most GPUs have no MIG mode
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0] == pynvml.NVML_DEVICE_MIG_ENABLE)
    return False


def _mig_instances(handle: Any) -> list[Any]:
    instances = []
    for number in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        with suppress(pynvml.NVMLError_NotFound):  # an empty slot
            instances.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, number))
    return instances


def _device(handle: Any, major: int, minor: int, host_memory_bytes: int) -> Device:
    name = pynvml.nvmlDeviceGetName(handle)
    if is_unified := bool(_UNIFIED_MEMORY_NAMES.search(name)):
        memory = int((1 - _HOST_SHARE) * host_memory_bytes)
        host_memory_bytes -= memory
    else:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    return Device(
        id=pynvml.nvmlDeviceGetUUID(handle),
        kind="cuda",
        name=name,
        memory_bytes=memory,
        host_memory_bytes=host_memory_bytes,
        unified_memory=is_unified,
        capability=major + minor / 10,
        fast_bfloat16=major >= 8,
        flash_attention=major >= 8 and importlib.util.find_spec("flash_attn") is not None,
    )
