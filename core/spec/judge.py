"""The grader that asks a language model, and the endpoints that the operator lists for it."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from core.spec.base import Section, invalid
from core.spec.grader_base import (
    DEFAULT_CONCURRENCY,
    MAX_CONCURRENCY,
    NO_CONTROL_CODES,
    ReadingGrader,
    WaitingGrader,
    checked_template,
)
from core.spec.grader_texts import ANSWER_PARTS, names_in_template, split_path

JudgeText = Annotated[str, Field(min_length=1, max_length=50_000), AfterValidator(checked_template)]
Label = Annotated[str, Field(min_length=1, max_length=100, pattern=NO_CONTROL_CODES)]


class JudgeEndpoint(BaseModel):
    """An OpenAI-compatible server. It names the variable that holds its key, and never the key."""

    model_config = ConfigDict(extra="forbid")

    url: str = Field(pattern=r"^https?://[^\s@?#]+$")  # up to `/chat/completions`
    model: str | None = None  # by default, the endpoint's own name
    key_variable: str | None = Field(None, pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")
    concurrency: int = Field(MAX_CONCURRENCY, ge=1)  # the most requests of one grader at once


class JudgeMessage(Section):
    """One message to a judge."""

    role: Literal["system", "user", "assistant"]
    """Who speaks."""
    content: JudgeText
    """Its text, with names in braces as in a rubric. `{@text}` is the completion."""


class JudgeGrader(WaitingGrader, ReadingGrader):
    """Asks a language model to judge the completion by a rubric."""

    type: Literal["judge"]
    """The grader."""
    rubric: JudgeText | None = None
    """What makes a completion good. The judge sees it with the prompt and the completion. In it,
    `{name}` is the row's column, `{reference}` is the row's own completion, and `{{` and `}}` are
    braces."""
    messages: list[JudgeMessage] | None = Field(None, min_length=1, max_length=100)
    """In place of a rubric, all that the judge is shown, apart from the form of its verdict."""
    model: str | None = Field(None, min_length=1, max_length=1000)
    """A model that runs on the job's device: a job, an alias, a hub id or a folder."""
    revision: str | None = Field(None, min_length=1, max_length=200)
    """A branch, tag or commit of a hub `model`."""
    endpoint: str | None = Field(None, min_length=1, max_length=200, pattern=NO_CONTROL_CODES)
    """In place of `model`, a name that the operator has listed in `TUNERY_JUDGE_ENDPOINTS`."""
    mode: Literal["score", "rank"] = "score"
    """`rank` shows the judge a prompt's whole group, and scores the best 1 and the worst 0. A
    completion without a group, as in the report, is scored alone."""
    range: list[float] = Field([0, 10], min_length=2, max_length=2)
    """The lowest and the highest score that the judge may give."""
    normalize: bool = True
    """Scale the judge's score from `range` to between 0 and 1."""
    labels: dict[Label, float] | None = Field(None, min_length=2, max_length=100)
    """Have the judge choose one of these labels, and give that label's score."""
    unreadable_score: float | None = None
    """The score of a completion whose judgement cannot be read on any try, given with a warning.
    If null, the job saves a checkpoint and fails."""
    max_tokens: int = Field(1024, ge=4, le=10**6)
    """The most tokens in one judgement, thinking included."""
    temperature: float | None = Field(None, ge=0, le=2)
    """The judge's temperature. If null, a `model` is greedy and an endpoint uses its default."""
    top_p: float | None = Field(None, gt=0, le=1)
    """The judge's top-p."""
    seed: int | None = Field(None, ge=0, le=2**63 - 1)
    """The seed of the judge's sampling."""
    reasoning_effort: str | None = Field(None, pattern=r"^[a-z]{1,20}$")
    """How long a reasoning model thinks, such as `low`. `none` turns a `model`'s thinking off."""
    retries: int = Field(4, ge=0, le=10)
    """How many more times to try a request that fails, and to ask again for a verdict that cannot
    be read."""
    timeout_seconds: float = Field(120.0, ge=0.01, le=3600)
    """How long an endpoint may stay silent on one try."""
    concurrency: int = Field(DEFAULT_CONCURRENCY, ge=1, le=MAX_CONCURRENCY)
    """The most judgements that are asked for at once."""

    @property
    def templates(self) -> list[str]:
        return [self.rubric] if self.rubric else [each.content for each in self.messages or []]

    @model_validator(mode="after")
    def _check_judge(self) -> Self:
        if (self.model is None) == (self.endpoint is None):
            raise invalid("model", "Give either a `model` on this box, or a listed `endpoint`.")
        if self.revision and self.endpoint:
            raise invalid("revision", "Only a hub `model` has revisions. Leave this out.")
        if (self.rubric is None) == (self.messages is None):
            raise invalid("rubric", "Give either a `rubric` or `messages`.")
        if self.range[0] >= self.range[1]:
            raise invalid("range", "Give the lowest score first, and then a higher one.")
        if self.labels and len({label.casefold().strip() for label in self.labels}) < len(
            self.labels
        ):
            raise invalid("labels", "Two labels differ only in case. Make them differ clearly.")
        if self.labels and len(set(self.labels.values())) == 1:
            raise invalid("labels", "Every label has the same score, which would teach nothing.")
        if self.mode == "rank" and (self.messages or self.labels):
            raise invalid("mode", "A group is ranked by a `rubric`, without messages or labels.")
        if self.mode == "rank" and self._names_completion():
            raise invalid(
                "rubric", "The judge is shown each completion. Remove the {@…} from this."
            )
        if self.messages and not self._names_completion():
            raise invalid("messages", "The judge would not see the completion. Add {@text}.")
        return self

    def _names_completion(self) -> bool:
        names = (name for template in self.templates for name in names_in_template(template))
        return any(split_path(name)[0] in ANSWER_PARTS for name in names)
