"""A simulated GPU: its properties, and a record of what has run on it."""

from collections import Counter
from dataclasses import dataclass, field

GIB = 2**30


@dataclass
class Card:
    name: str = "Simulated A10"
    capability: tuple[int, int] = (8, 6)
    memory_bytes: int = 24 * GIB
    uuid: str = "GPU-0"
    # What NVML says of it.
    others_bytes: int = 0
    context_bytes: int = GIB // 2
    nvml_memory_error: int | None = None
    mig_instances: list["Card"] | None = None
    # What goes wrong on it.
    free_bytes: int | None = None  # for this process, where that is less than NVML shows
    torch_error: str | None = None
    has_compiler: bool = True
    # What this process has done on it.
    held_bytes: int = 0
    peak_bytes: int = 0
    calls: Counter = field(default_factory=Counter)

    @property
    def room_bytes(self):
        return self.memory_bytes if self.free_bytes is None else self.free_bytes


def t4(**fields):
    return Card("Simulated T4", (7, 5), 15 * GIB, **fields)
