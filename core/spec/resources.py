"""The `resources` section of a job spec."""

from typing import Literal

from pydantic import Field

from core.spec.base import SpecSection

Priority = Literal["low", "normal", "high"]
Strategy = Literal["data_parallel", "sharded", "layers"]


class Resources(SpecSection):
    """Devices, priority and time."""

    devices: int = Field(1, ge=1, le=64)
    """Devices to train on, all of one worker."""
    strategy: Literal["auto", Strategy] = "auto"
    """How several devices share the work: a whole copy on each (`data_parallel`), a share of every
    weight on each (`sharded`), or some layers on each, in one process (`layers`)."""
    priority: Priority = "normal"
    """Jobs start by priority, then by fair share, then by age."""
    time_limit_seconds: int | None = Field(None, ge=1, le=10**9)
    """The most time on its devices, over all attempts. At the limit the job saves a checkpoint and
    fails; it can be retried from there with a higher one."""
