"""The memory that other programs hold on this worker's GPUs."""

import logging
from collections.abc import Mapping

import psutil
import pynvml

from core.spec.hardware import Device
from worker.devices import nvml

logger = logging.getLogger("tunery")


class OtherPrograms:
    def __init__(self, devices: list[Device]) -> None:
        self._gpus = [device for device in devices if device.kind == "cuda"]
        self._when_idle: dict[str, int] = {}
        self._silent: set[str] = set()
        if self._gpus:
            pynvml.nvmlInit()

    def held_bytes(self, planned: Mapping[str, int]) -> dict[str, int]:
        """Returns the bytes that other programs hold on each GPU.

        `planned` is the estimated memory of this worker's own jobs on each device.
        """
        if not self._gpus:
            return {}
        ours = {process.pid for process in psutil.Process().children(recursive=True)}
        return {gpu.id: self._held_on(gpu, planned.get(gpu.id, 0), ours) for gpu in self._gpus}

    def _held_on(self, gpu: Device, planned: int, ours: set[int]) -> int:
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.id)
            used = nvml.used_bytes(handle, gpu)
            processes = nvml.bytes_by_process(handle) if planned else {}
        except pynvml.NVMLError as error:
            if gpu.id not in self._silent:
                logger.warning("%s does not answer (%s), so it gets no jobs.", gpu.id, error)
            self._silent.add(gpu.id)
            return gpu.memory_bytes
        self._silent.discard(gpu.id)
        if not planned:
            self._when_idle[gpu.id] = used
            return used
        if own := sum(size for pid, size in processes.items() if pid in ours):
            return max(used - own, 0)
        # In a container NVML gives the host's process ids, so our own cannot be picked out.
        return max(used - planned, min(self._when_idle.get(gpu.id, 0), used))
