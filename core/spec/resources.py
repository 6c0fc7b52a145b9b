"""The `resources` section of a job spec."""

from typing import Literal

from pydantic import Field

from core.spec.base import SpecSection

Priority = Literal["low", "normal", "high"]
Strategy = Literal["data_parallel", "sharded", "layers"]


class Resources(SpecSection):
    """Devices, priority and time."""

    devices: int = Field(1, ge=1, le=64)
    """How many devices to train on. They must all belong to one worker."""
    strategy: Literal["auto", Strategy] = "auto"
    """How several devices share the work. `data_parallel` puts a whole copy of the model on each,
    `sharded` a share of every weight, and `layers` some of the layers, in one process. `auto` takes
    the fastest that fits."""
    priority: Priority = "normal"
    """Jobs start by priority, then by fair share, then by age."""
    time_limit_seconds: int | None = Field(None, ge=1, le=10**9)
    """The most time that the job may spend on its devices, over all attempts. At the limit it saves
    a checkpoint and fails. It can be retried from there with a higher limit."""
