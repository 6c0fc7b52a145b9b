"""The most memory that this process has held on its device, and keeping that low."""

import ctypes
import resource
import sys

import torch

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # glibc's
_others: list[int] = []


def peak_memory_bytes() -> int:
    if _others:
        return max(_others)
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_reserved()
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def count_peak_of_others(peak: int) -> None:
    """For a process that leaves the work to ranks."""
    _others.append(peak)


def release_heap(device: str) -> None:
    """Small tensors come from the heap and large ones do not, so on a CPU the heap that a short
    micro-batch has freed would stay resident beside the tensors of a long one."""
    if device == "cpu" and _malloc_trim:
        _malloc_trim(0)
