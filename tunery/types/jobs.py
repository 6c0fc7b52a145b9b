"""Jobs, their history, the queue and sweeps."""

from typing import Any

from tunery.types.base import Error, Result
from tunery.types.plans import Plan


class Progress(Result):
    stage: str | None
    step: int
    total_steps: int | None
    loss: float | None
    eval_loss: float | None
    reward: float | None
    eval_reward: float | None
    tokens_per_second: float | None
    seconds_left: float | None


class WaitReason(Result):
    code: str
    message: str


class QueuePlace(Result):
    position: int | None
    reason: WaitReason
    estimated_start: int | None


class ResolvedAlias(Result):
    param: str
    alias: str
    version: int
    model: str


class Job(Result):
    id: str
    name: str | None
    metadata: dict[str, str]
    owner: str
    shared: bool
    status: str
    stopping: str | None
    queue: QueuePlace | None
    progress: Progress
    error: Error | None
    spec: dict[str, Any]
    resolved_aliases: list[ResolvedAlias] = []
    plan: Plan | None
    code_hashes: dict[str, str] = {}
    attempts: int
    device_seconds: float
    stored_bytes: int
    created_at: int
    started_at: int | None
    finished_at: int | None

    @property
    def has_ended(self) -> bool:
        return self.status in ("succeeded", "failed", "cancelled")


class Trial(Result):
    id: str
    settings: dict[str, Any]
    learning_rate: float | None
    status: str
    outcome: str
    step: int
    total_steps: int | None
    value: float | None


class SweepFinding(Result):
    code: str
    message: str
    field: str | None


class Sweep(Result):
    id: str
    owner: str
    status: str
    best: str | None
    metric: str
    grid: dict[str, list[Any]]
    trials: list[Trial]
    steps_trained: int
    full_grid_steps: int
    findings: list[SweepFinding]
    error: Error | None
    created_at: int
    finished_at: int | None


class Event(Result):
    id: str
    type: str
    level: str
    message: str
    data: dict[str, Any]
    created_at: int


class Metric(Result):
    step: int
    loss: float | None
    eval_loss: float | None
    learning_rate: float
    grad_norm: float | None
    epoch: float
    tokens: int
    tokens_per_second: float
    device_memory_bytes: int


class QueueEntry(Result):
    id: str
    owner: str
    name: str | None
    status: str
    priority: str
    devices: int | None
    position: int | None
    reason: WaitReason | None
    estimated_start: int | None
    estimated_seconds: int | None
