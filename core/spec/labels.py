"""What a plan and a report say about each label of a classifier."""

from core.spec.base import Record


class LabelCount(Record):
    """A label, and how many examples have it."""

    name: str
    """The label."""
    id: int | None = None
    """The number of the head's output for it. Null if only held-out rows have it, and so the
    classifier can never give it."""
    train: int = 0
    """Training examples with this label."""
    eval: int = 0
    """Held-out examples with this label."""


class LabelResult(Record):
    """How the job's classifier does on one label."""

    name: str
    """The label."""
    rows: int
    """The measured examples that have it."""
    precision: float
    """The share that have it, of the examples that were given it. 0 if none was."""
    recall: float
    """The share that were given it, of the examples that have it."""
    f1: float
    """The harmonic mean of those two."""
    mistaken_for: str | None = None
    """The wrong label that its examples got most often. Null if all are right."""
