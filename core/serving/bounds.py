"""Limits the chat process's memory, so that a wrong estimate fails a request and never a job."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

# Address space, of which a tokenizer's threads reserve much and touch little.
TEMPLATE_BYTES = 2 * 2**30
CUDA_CONTEXT_BYTES = 600 * 2**20  # outside torch's allocator, and so outside its limit


def stay_within(memory_bytes: int) -> None:
    """Limits this process's GPU memory to `memory_bytes` from now on."""
    total = torch.cuda.get_device_properties(0).total_memory
    share = (memory_bytes - CUDA_CONTEXT_BYTES) / total
    torch.cuda.set_per_process_memory_fraction(min(share, 1.0))


@contextmanager
def bounded_memory() -> Iterator[None]:
    """Limits how much more CPU memory the process may take inside the block.

    A job's chat template is a user's own code, and can ask for any amount.
    """
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if before[0] == resource.RLIM_INFINITY:
        most = psutil.Process().memory_info().data + TEMPLATE_BYTES
        resource.setrlimit(resource.RLIMIT_DATA, (most, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
