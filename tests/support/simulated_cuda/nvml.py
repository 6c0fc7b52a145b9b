"""NVML's responses for simulated GPUs. A handle is the GPU's own object. This imports no torch."""

import os
from types import SimpleNamespace

import pynvml


def functions(cards, driver="580.65", cuda=13_000):
    """Returns stand-ins for pynvml's functions, by name."""

    def by_uuid(uuid):
        for card in cards:
            for each in (card, *(card.mig_instances or [])):
                if each.uuid == uuid:
                    return each
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)

    return {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: driver,
        "nvmlSystemGetCudaDriverVersion": lambda: cuda,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda number: cards[number],
        "nvmlDeviceGetHandleByUUID": by_uuid,
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetCudaComputeCapability": lambda card: tuple(card.capability),
        "nvmlDeviceGetMemoryInfo": _memory,
        "nvmlDeviceGetComputeRunningProcesses": _processes,
        "nvmlDeviceGetMigMode": _mig_mode,
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": _mig_instance,
    }


def _memory(card, version=None):
    if card.mig_instances is not None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    if card.nvml_memory_error:
        raise pynvml.NVMLError(card.nvml_memory_error)
    return SimpleNamespace(total=card.memory_bytes, used=card.others_bytes)


def _processes(card):
    """Lists only the calling process, since each process has its own copy of the GPU."""
    if card.uuid.startswith("MIG-"):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)
    own = SimpleNamespace(pid=os.getpid(), usedGpuMemory=card.context_bytes + card.held_bytes)
    return [own] if card.peak_bytes else []


def _mig_mode(card):
    if card.mig_instances is None:
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    return [pynvml.NVML_DEVICE_MIG_ENABLE] * 2


def _mig_instance(card, number):
    if number >= len(card.mig_instances):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
    return card.mig_instances[number]
