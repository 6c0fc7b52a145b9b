"""What the kinds of grader have in common."""

from typing import Annotated

from pydantic import AfterValidator, Field

from core.spec.base import Section
from core.spec.grader_texts import fill_reference

DEFAULT_CONCURRENCY, MAX_CONCURRENCY = 64, 1024
# Spelt out, since tools that read the OpenAPI schema may not know \P{Cc}.
NO_CONTROL_CODES = r"^[^\x00-\x1f\x7f-\x9f]+$"


def checked_template(template: str) -> str:
    fill_reference(template, str)
    return template


Reference = Annotated[str, Field(min_length=1, max_length=10_000), AfterValidator(checked_template)]


class GraderBase(Section):
    type: str
    weight: float = Field(1.0, ge=-1e6, le=1e6)
    """The reward is the sum of each score times its weight. A negative weight is a penalty."""
    name: str | None = Field(None, min_length=1, max_length=100, pattern=NO_CONTROL_CODES)
    """The grader's name in metrics. If null, it is the type or the plug-in's name, with a number
    added if that repeats."""

    @property
    def label(self) -> str:
        return self.name or self.type


class ReadingGrader(GraderBase):
    """A grader that reads the completion's text."""

    include_thinking: bool = False
    """Grade the whole completion, including its thinking. By default only the text after the
    thinking is graded."""


class WaitingGrader(GraderBase):
    """A grader that may wait on something outside the job, and so may fail now and then."""

    retries: int = Field(2, ge=0, le=10)
    """How many more times to try a completion on which the grader fails or runs out of time. If
    the last try fails too, the job saves a checkpoint and fails."""
