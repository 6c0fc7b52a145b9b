"""Measures this process's peak memory on its device, and manages the CPU heap."""

import ctypes
import os
import resource
import sys
from contextlib import suppress

import pynvml
import torch

from core.protocol.tasks import MemoryRanOut, Reporter
from core.sizing.memory import CALIBRATIONS

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_others: list[int] = []


def peak_memory_bytes() -> int:
    """Returns the most that torch has held on any one GPU, or the process's resident peak."""
    if torch.cuda.is_initialized():
        return max(map(torch.cuda.max_memory_reserved, range(torch.cuda.device_count())))
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def process_peak_bytes() -> int:
    """Returns the peak that the plan estimates, which on a GPU includes CUDA's own memory."""
    if _others:
        return max(_others)
    return peak_memory_bytes() + (_context_bytes() if torch.cuda.is_initialized() else 0)


def _context_bytes() -> int:
    """Returns what the process holds on its first GPU outside torch's allocator."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0]
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(
            pynvml.nvmlDeviceGetHandleByUUID(first)
        ):
            if process.pid == os.getpid() and process.usedGpuMemory:
                return max(int(process.usedGpuMemory) - torch.cuda.memory_reserved(0), 0)
    # In a container, NVML lists the host's process ids and ours is not found. Use the figure that
    # the estimate assumes.
    return CALIBRATIONS["cuda"].process_bytes


def report_if_out_of_memory(error: Exception, report: Reporter) -> None:
    if isinstance(error, torch.OutOfMemoryError) and torch.cuda.is_initialized():
        report(MemoryRanOut(peak_memory_bytes=process_peak_bytes()))


def count_peak_of_others(peak: int) -> None:
    """Records the peak of a rank, in the process that started the ranks."""
    _others.append(peak)


def release_heap(device: str) -> None:
    """Gives the heap's free memory back to the system, on a CPU.

    Small tensors come from the heap and large ones do not, so what a short micro-batch has freed
    would otherwise stay resident beside the tensors of a long one.
    """
    if device == "cpu" and _IS_GLIBC:
        _libc.malloc_trim(0)


def keep_heap(device: str) -> None:
    """Makes the heap keep its free memory, on a CPU, for passes that are all of about one size.

    Each pass then reuses the memory of the last. Asking the system for it again would cost a sixth
    of the time.
    """
    if device == "cpu" and _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that glibc takes
        _libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
