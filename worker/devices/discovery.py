"""Finding this box's devices, without torch and without starting CUDA."""

import importlib.metadata
import logging
import os
import platform
from collections.abc import Callable
from pathlib import Path

import psutil

from core.errors import TuneryError
from core.spec.hardware import Device
from worker.devices.cuda_order import visible_uuids
from worker.devices.nvml import PhysicalGpu, find_physical_gpus

logger = logging.getLogger("tunery")


def find_devices(
    asked: str | None, slots: int | None = None, warn: Callable[[str], None] = logger.warning
) -> list[Device]:
    """Returns the devices to work on, and calls `warn` for each GPU that is skipped.

    `asked` is `cpu`, or GPUs by their UUIDs or their numbers in nvidia-smi. The default is every
    visible GPU, or the CPU if there is none.
    """
    if asked == "cpu":
        return _slots(slots or 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    physical_gpus = find_physical_gpus(_cpu().memory_bytes)
    if asked is None and (not physical_gpus or visible in ("", "-1")):
        return _slots(slots or 1)
    if slots is not None:
        raise TuneryError(
            "--slots divides a CPU; a GPU takes as many jobs as fit in its memory. Leave it out, "
            "or pass --devices cpu.",
            code="invalid_setting",
        )
    if asked is not None:
        physical_gpus = [_named(name.strip(), physical_gpus) for name in asked.split(",")]
    elif visible is not None:
        physical_gpus = [
            _named(name, physical_gpus) for name in _in_cudas_order(visible, physical_gpus)
        ]
    if importlib.metadata.version("torch").endswith("+cpu"):
        raise TuneryError(
            "This box has a GPU, but torch is a CPU build. Run `make install TORCH_CUDA=cu130` "
            "(`cu126` for a driver before 580 or a GPU before Turing), or pass --devices cpu.",
            code="invalid_setting",
        )
    return _devices_of(physical_gpus, warn)


def _devices_of(physical_gpus: list[PhysicalGpu], warn: Callable[[str], None]) -> list[Device]:
    skipped = [
        f"GPU {c.number} ({c.name}) is skipped: {c.problem}." for c in physical_gpus if c.problem
    ]
    gpus = {gpu.id: gpu for physical in physical_gpus for gpu in physical.devices}
    if not gpus:
        message = f"{' '.join(skipped)} See what nvidia-smi says, or pass --devices cpu."
        raise TuneryError(message, code="device_unavailable")
    for reason in skipped:
        warn(reason)
    return list(gpus.values())


def _in_cudas_order(visible: str, physical_gpus: list[PhysicalGpu]) -> list[str]:
    """Returns the entries of CUDA_VISIBLE_DEVICES as names that mean the same GPUs to NVML."""
    names = [name.strip() for name in visible.split(",")]
    is_bus_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    are_alike = (
        len({physical.name for physical in physical_gpus}) == 1
    )  # then CUDA uses bus order too
    if is_bus_order or are_alike or not any(name.isdecimal() for name in names):
        return names
    ids = [gpu.id for physical in physical_gpus for gpu in physical.devices] + [
        physical.uuid for physical in physical_gpus
    ]
    return [next((id for id in ids if id.endswith(uuid)), uuid) for uuid in visible_uuids()]


def _named(name: str, physical_gpus: list[PhysicalGpu]) -> PhysicalGpu:
    """Returns the GPU with this number or UUID. For a MIG name, it has only that instance."""
    for physical in physical_gpus:
        if name == str(physical.number) or (
            name.startswith("GPU-") and physical.uuid.startswith(name)
        ):
            return physical
        for gpu in physical.devices:
            if name.startswith("MIG-") and gpu.id.startswith(name):
                return PhysicalGpu(physical.number, physical.uuid, physical.name, [gpu])
    found = (
        ", ".join(f"{physical.number} ({physical.name})" for physical in physical_gpus) or "none"
    )
    raise TuneryError(
        f"There is no GPU '{name}'. The GPUs here: {found}. Check --devices and "
        "CUDA_VISIBLE_DEVICES, or pass --devices cpu.",
        code="invalid_setting",
    )


def _slots(count: int) -> list[Device]:
    """Divides the CPU into devices with equal shares of memory, so that their jobs fit together."""
    cpu = _cpu()
    part = {"memory_bytes": cpu.memory_bytes // count}
    return [cpu.model_copy(update=part | {"id": f"cpu-{n}" if n else "cpu"}) for n in range(count)]


def threads_for(devices: list[Device]) -> int | None:
    """Returns the threads for each job if several CPU slots share the cores, and otherwise None."""
    if devices[0].kind != "cpu" or len(devices) == 1:
        return None
    cores = min(psutil.cpu_count(logical=False) or 1, len(psutil.Process().cpu_affinity() or [0]))
    return max(cores // len(devices), 1)


def _cpu() -> Device:
    limit = kernel_file("/sys/fs/cgroup/memory.max").strip()  # a container's, if it has one
    memory = psutil.virtual_memory().total
    return Device(
        id="cpu",
        kind="cpu",
        name=f"CPU ({platform.machine()}, {psutil.cpu_count()} threads)",
        memory_bytes=min(memory, int(limit)) if limit.isdigit() else memory,
        fast_bfloat16="bf16" in kernel_file("/proc/cpuinfo"),
    )


def kernel_file(path: str) -> str:
    return Path(path).read_text() if Path(path).exists() else ""
