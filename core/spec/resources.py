"""The `resources` section of a job spec."""

from typing import Literal

from pydantic import Field

from core.spec.base import Section

Priority = Literal["low", "normal", "high"]
Strategy = Literal["data_parallel", "sharded", "layers"]


class Resources(Section):
    """Devices and priority."""

    devices: int = Field(1, ge=1, le=1)
    """Devices to train on. A job runs on one."""
    priority: Priority = "normal"
    """Jobs start by priority, then by age."""
