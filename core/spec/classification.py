"""The algorithm that trains a classifier."""

from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import Field, model_validator

from core.spec.base import invalid
from core.spec.objective import Objective

if TYPE_CHECKING:
    from core.spec.job import JobSpec

MOST_LABELS = 10_000
LONGEST_LABEL = 200
Label = Annotated[str, Field(min_length=1, max_length=LONGEST_LABEL)]


class Classify(Objective):
    """Trains a classifier, which gives a text one of several labels. It puts a classification head
    on an encoder or a decoder, and learns from rows such as `text,label`."""

    name: Literal["classify"]
    """The algorithm."""
    labels: Annotated[list[Label], Field(min_length=2, max_length=MOST_LABELS)] | None = None
    """The labels' names, in the order of the head's outputs. Rows whose labels are 0, 1, 2 and so
    on get the names at those places. If null, a classifier in `model` keeps its labels, and any
    other model gets the training rows' labels, sorted."""
    class_weights: Literal["none", "balanced"] = "none"
    """`balanced` gives every label the same weight in the loss, however few rows it has."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each row's target that is spread evenly over all labels."""

    title = "Classifier"
    head = "labels"
    data_kind = "classes"
    metrics = ("accuracy", "macro_f1", "loss")
    allows_dropout = True
    lora_learning_rate = 2e-4
    full_learning_rate = 2e-5
    fewest_measured_rows = 5000  # Each costs one short pass, and rare labels need many rows.

    @property
    def named_labels(self) -> list[str] | None:
        return self.labels

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        if self.labels and len(set(self.labels)) < len(self.labels):
            raise invalid("labels", "A label is listed twice. Remove one.")
        return self

    def check_job(self, job: "JobSpec") -> None:
        for field in sorted({"id2label", "label2id", "problem_type"} & job.config_overrides.keys()):
            raise invalid(f"config_overrides.{field}", "Name the labels in algorithm.labels.")
