"""Sweeps, as the API shows them."""

from typing import Any, Literal

from api.schemas.jobs import Error
from core.spec.base import Record
from core.spec.sweep import Round
from core.store.tables import JobStatus, SweepStatus


class RoundScore(Record):
    """How a trial stood at the end of a round."""

    step: int
    """The step at which it was compared."""
    value: float | None
    """Its held-out metric. Null if that was not finite."""


class TrialView(Record):
    """One job of a sweep."""

    id: str
    """The job's id."""
    settings: dict[str, Any]
    """Its values from the grid."""
    learning_rate: float | None
    """Its peak learning rate. Null until it is planned."""
    status: JobStatus
    """The job's status. It is `paused` between rounds, and `cancelled` once it has lost."""
    outcome: Literal["competing", "won", "stopped", "failed"]
    """Its standing in the sweep."""
    step: int
    """The optimizer steps that it has done."""
    total_steps: int | None
    """The steps of its full run. Null until it is planned."""
    value: float | None
    """Its held-out metric in the last round that it finished."""
    scores: list[RoundScore]
    """Its result in each round that it finished."""


class SweepFinding(Record):
    """Something to know before trusting a sweep's winner."""

    code: Literal["leaders_tied", "edge_of_grid"]
    """The finding, as a stable word for programs."""
    message: str
    """The finding, as a sentence."""
    field: str | None
    """The grid's field, for `edge_of_grid`."""


class SweepView(Record):
    """A search over a grid of settings."""

    id: str
    """Each trial has this as its `metadata.sweep`."""
    object: Literal["sweep"] = "sweep"
    """The kind of object."""
    owner: str
    """Who submitted it."""
    status: SweepStatus
    """`succeeded` means that the winner's exports were reloaded and checked."""
    best: str | None
    """The id of the winning job. Null until the last round is decided."""
    metric: str
    """The held-out metric that ranks the trials."""
    grid: dict[str, list[Any]]
    """The values that are tried."""
    trials: list[TrialView]
    """The trials, best first: by how many rounds they lasted, and then by their value."""
    rounds: list[Round]
    """The rounds of successive halving."""
    rounds_done: int
    """How many of them are decided."""
    steps_trained: int
    """The optimizer steps that all trials have done together."""
    full_grid_steps: int
    """The steps that the planned trials would take if none were stopped."""
    findings: list[SweepFinding]
    """Whether the leaders cannot be told apart, or the best value is at the edge of the grid."""
    error: Error | None
    """Why it failed."""
    created_at: int
    """When it was submitted."""
    finished_at: int | None
    """When it ended."""
