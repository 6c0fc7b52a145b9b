"""The most memory that this process has held on its device, and keeping that low."""

import ctypes
import resource
import sys

import torch

_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "malloc_trim")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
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
    if device == "cpu" and _IS_GLIBC:
        _libc.malloc_trim(0)


def keep_heap(device: str) -> None:
    """For passes that are all of about one size. Each then takes its tensors from the memory of the
    last, where asking the kernel for it again would cost a sixth of the time."""
    if device == "cpu" and _IS_GLIBC:
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)  # the most that glibc takes
        _libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
