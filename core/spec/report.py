"""The report: whether the job helped, and the evidence that its exports are the trained model."""

from typing import Literal

from core.spec.base import Record
from core.spec.job import Export


class HeldOutLoss(Record):
    """The loss on the held-out examples: per trained token for SFT, else per example."""

    rows: int
    """How many examples."""
    before: float
    """The loss of the model that the job started from."""
    after: float
    """The loss of the trained model."""
    change_low: float
    """The lower end of a 95% paired bootstrap interval for after - before."""
    change_high: float
    """The upper end of that interval."""


class HeldOutMeasure(Record):
    """The mean of a measure over the held-out examples. Higher is better."""

    rows: int
    """How many examples."""
    before: float
    """For the model that the job started from."""
    after: float
    """For the trained model."""
    change_low: float
    """The lower end of a 95% paired bootstrap interval for after - before."""
    change_high: float
    """The upper end of that interval."""


class ExportCheck(Record):
    """One export, reloaded in a fresh process and compared with the trained model."""

    artifact: Export
    """The export."""
    device: str
    """The one device that held every parameter and buffer."""
    kl_export: float
    """Mean KL divergence from the trained model to the reloaded export, in nats a token. For a
    reward model, half the mean squared difference of scores."""
    kl_start: float
    """The same, to the model that the job started from."""
    kl_rounding: float
    """The same, to the trained model with noise the size of the export's rounding."""
    threshold: float
    """The highest `kl_export` that passes."""
    conclusive: bool
    """False if training moved the model so little that the starting model would pass too."""


class Report(Record):
    """What a finished job achieved."""

    verdict: Literal["better", "worse", "not_shown"]
    """`better` or `worse` if the interval of the held-out loss (in RL, reward) excludes no
    change."""
    held_out: HeldOutLoss | None
    """Null if nothing was held out, and in RL."""
    measures: dict[str, HeldOutMeasure] = {}
    """`accuracy` for preferences; in RL, `reward` and each grader's `reward/NAME`."""
    checks: list[ExportCheck]
    """The check of each export."""
