"""The graders, which score a completion. A spec chooses one by its `type`."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from core.errors import did_you_mean
from core.spec.base import invalid
from core.spec.formula import FormulaError, names_in
from core.spec.grader_base import (
    DEFAULT_CONCURRENCY,
    MAX_CONCURRENCY,
    NO_CONTROL_CODES,
    GraderBase,
    ReadingGrader,
    Reference,
    WaitingGrader,
)
from core.spec.grader_texts import compiles_quickly, pattern_problem, schema_problem
from core.spec.judge import JudgeGrader

MAX_SCHEMA_CHARACTERS = 200_000
_QUICK_SCHEMA_CHARACTERS = 5_000
WordMetric = Literal[
    "rouge_1", "rouge_2", "rouge_3", "rouge_4", "rouge_5", "rouge_l", "bleu", "gleu", "meteor"
]


class ComparingGrader(ReadingGrader):
    """A grader that compares the completion with a reference."""

    reference: Reference | None = None
    """The text to compare with. In it, `{name}` is the row's column of that name, `{name.key[0]}`
    is a part of that column, and `{{` and `}}` are braces. If null, it is the row's own
    completion."""


class TextGrader(ComparingGrader):
    """A grader that compares texts, and can be pointed at a part of the completion."""

    input: Reference | None = None
    """The text to grade. If null, it is the completion. Here and in `reference`, `{@text}` is the
    completion, `{@json.key}` is a part of it read as JSON, and `{@calls[0].function.name}` is a
    part of its tool calls. A completion that lacks the part scores 0."""


class ExactGrader(TextGrader):
    """Scores 1 if the completion equals the reference, ignoring white space at either end."""

    type: Literal["exact"]
    """The grader."""
    ignore_case: bool = False
    """Treat upper and lower case as equal."""
    invert: bool = False
    """Score 1 if they differ instead."""


class ContainsGrader(TextGrader):
    """Scores 1 if the completion contains the reference."""

    type: Literal["contains"]
    """The grader."""
    ignore_case: bool = False
    """Treat upper and lower case as equal."""


class RegexGrader(ReadingGrader):
    """Scores 1 if a regular expression matches the completion."""

    type: Literal["regex"]
    """The grader."""
    pattern: str = Field(min_length=1, max_length=10_000)
    """The pattern, in the syntax of Python's `regex` package. `{name}` matches the text of the
    row's column of that name, and `{reference}` matches the row's own completion."""
    full_match: bool = False
    """The whole completion must match, not only a part of it."""
    ignore_case: bool = False
    """Treat upper and lower case as equal."""
    timeout_seconds: float = Field(2.0, ge=0.01, le=60)
    """The processor time allowed for one completion. A pattern that takes longer fails the job."""

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, template: str) -> str:
        if compiles_quickly(template) and (problem := pattern_problem(template)):
            raise invalid(None, problem)
        return template


class NumericGrader(ComparingGrader):
    """Scores 1 if the completion's final number equals the reference's. The final number is the one
    after `####` or in `\\boxed{}`, or else the last one. The reference must be one number, or end
    in a number that is marked in that way."""

    type: Literal["numeric"]
    """The grader."""
    tolerance: float = Field(0.0, ge=0)
    """The numbers may differ by this much."""
    relative_tolerance: float = Field(0.0, ge=0)
    """The numbers may also differ by this share of the reference."""
    require_marker: bool = False
    """Count only a number after `####` or in `\\boxed{}`."""


class MathGrader(ComparingGrader):
    """Scores 1 if the completion's final expression is mathematically equal to the reference, which
    may be a formula, equation, tuple, set or interval. The final expression is the one in
    `\\boxed{}` or after `####`, or else the last one."""

    type: Literal["math"]
    """The grader."""
    require_marker: bool = False
    """Count only an expression in `\\boxed{}` or after `####`."""
    timeout_seconds: float = Field(3.0, ge=0.1, le=60)
    """The processor time allowed for one completion. A completion that takes longer scores 0."""


class JsonGrader(GraderBase):
    """Scores 1 if the completion is valid JSON, and matches the schema if there is one."""

    type: Literal["json"]
    """The grader."""
    json_schema: dict[str, Any] | None = None
    """A JSON Schema: draft 2020-12, unless `$schema` names another. A `$ref` is never fetched."""
    allow_code_fence: bool = False
    """Also accept JSON inside one Markdown code block with nothing around it."""
    timeout_seconds: float = Field(10.0, ge=0.01, le=60)
    """The processor time allowed for checking one completion against the schema. A check that takes
    longer fails the job."""

    @field_validator("json_schema")
    @classmethod
    def _check_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if schema is None:
            return None
        try:
            text = json.dumps(schema, allow_nan=False)
        except (ValueError, RecursionError):
            raise invalid(
                None, "Holds a number that is not finite, or is nested too deep."
            ) from None
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise invalid(None, f"Longer than {MAX_SCHEMA_CHARACTERS:,} characters. Shorten it.")
        if len(text) <= _QUICK_SCHEMA_CHARACTERS and (problem := schema_problem(text)):
            raise invalid(None, problem)
        return schema


class SimilarityGrader(TextGrader):
    """Scores how similar the completion is to the reference, from 0 to 1."""

    type: Literal["similarity"]
    """The grader."""
    metric: Literal["fuzzy", WordMetric] = "fuzzy"
    """The measure of similarity. `fuzzy` and `rouge_l` are F1 scores of the longest common
    subsequence of characters and of words. `rouge_N` is the F1 score of shared runs of N words.
    `bleu` is smoothed, and `meteor` uses stems but no synonyms."""
    ignore_case: bool = True
    """Treat upper and lower case as equal."""


class LengthGrader(ReadingGrader):
    """Scores 1 if the completion's length is within bounds."""

    type: Literal["length"]
    """The grader."""
    unit: Literal["tokens", "characters"] = "tokens"
    """`tokens` counts every sampled token, including thinking. `characters` counts the graded
    text."""
    min: int | None = Field(None, ge=0, le=10**9)
    """The shortest length that scores 1."""
    max: int | None = Field(None, ge=0, le=10**9)
    """The longest length that scores 1. If it is set, a completion that was cut off scores 0."""
    margin: int = Field(0, ge=0, le=10**9)
    """Beyond a bound, the score falls linearly to 0 over this many units."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not self.min and self.max is None:
            raise invalid("max", "Every length would score 1. Give `min`, `max` or both.")
        if self.max is not None and self.max < (self.min or 0):
            raise invalid("max", "This is below `min`. Raise it, or lower `min`.")
        return self


class ThinkFormatGrader(GraderBase):
    """Scores 1 if the completion is one block of thinking that is not empty, followed by an answer.
    The block may use the model's own markers or `<think>` tags."""

    type: Literal["think_format"]
    """The grader."""


class RewardModelGrader(GraderBase):
    """Scores the prompt and the completion with a reward model."""

    type: Literal["reward_model"]
    """The grader."""
    model: str = Field(min_length=1, max_length=1000)
    """The id of a `reward` job or of its checkpoint, a hub id, or a folder under
    `TUNERY_MODEL_ROOTS`."""
    revision: str | None = Field(None, min_length=1, max_length=200)
    """A branch, tag or commit of a hub `model`."""


class PythonGrader(WaitingGrader):
    """Scores with a plug-in that the operator has installed. Code in a request never runs."""

    type: Literal["python"]
    """The grader."""
    plugin: str = Field(min_length=1, max_length=80, pattern=NO_CONTROL_CODES)
    """An entry point in the group `tunery.graders`, or a file in `TUNERY_GRADER_ROOTS` without its
    `.py`."""
    args: dict[str, Any] = {}
    """Keyword arguments for the plug-in."""
    timeout_seconds: float = Field(60.0, ge=0.01, le=3600)
    """The wall-clock time allowed for one try on one completion."""
    concurrency: int | None = Field(None, ge=1, le=MAX_CONCURRENCY)
    """How many completions to grade at once. If null, it is the plug-in's `TUNERY_CONCURRENCY`,
    or else 64 for an async function and 1 for a plain one, which may keep state."""

    @property
    def label(self) -> str:
        return self.name or self.plugin


class ClientGrader(WaitingGrader):
    """Scores with a function in a process on your own machine, which `tunery train --grader` or
    `client.serve_graders` runs. The job waits while no such process is there."""

    type: Literal["client"]
    """The grader."""
    name: str = Field(min_length=1, max_length=100, pattern=NO_CONTROL_CODES)
    """The name under which your process serves the function. Metrics show it too."""
    args: dict[str, Any] = {}
    """Keyword arguments for the function."""
    timeout_seconds: float = Field(60.0, ge=0.01, le=3600)
    """The wall-clock time allowed for one try on one completion."""
    concurrency: int = Field(DEFAULT_CONCURRENCY, ge=1, le=MAX_CONCURRENCY)
    """How many completions your process grades at once."""


class FormulaGrader(GraderBase):
    """Combines the scores of the graders before it with arithmetic. To count those graders only
    here, give them a `weight` of 0."""

    type: Literal["formula"]
    """The grader."""
    formula: str = Field(min_length=1, max_length=2000)
    """The formula, such as `exact * (1 + length) / 2`. It may use numbers, graders' names, `+ - * /
    ^`, and `min`, `max`, `abs`, `floor`, `ceil`, `exp`, `sqrt` and `log`."""

    @field_validator("formula")
    @classmethod
    def _check_formula(cls, formula: str) -> str:
        try:
            names_in(formula)
        except FormulaError as error:
            raise invalid(None, str(error)) from None
        return formula


_TYPES = (
    "exact", "contains", "regex", "numeric", "math", "json", "similarity", "length",
    "think_format", "reward_model", "judge", "python", "client", "formula",
)  # fmt: skip


def _expand_type(given: Any) -> Any:
    given = {"type": given} if isinstance(given, str) else given
    if isinstance(given, dict) and given.get("type") not in _TYPES:
        known = f" Use one of {', '.join(_TYPES)}."
        if not isinstance(asked := given.get("type"), str):
            raise invalid("type", f"A grader needs a type.{known}")
        asked = asked[:80]
        raise invalid("type", f"'{asked}' is not known.{did_you_mean(asked, _TYPES) or known}")
    return given


def _tag(given: Any) -> str:
    """Returns the grader's type in angle brackets, which keep it out of an error's field path."""
    return f"<{given.get('type') if isinstance(given, dict) else getattr(given, 'type', None)}>"


_Config = Annotated[
    Annotated[ExactGrader, Tag("<exact>")]
    | Annotated[ContainsGrader, Tag("<contains>")]
    | Annotated[RegexGrader, Tag("<regex>")]
    | Annotated[NumericGrader, Tag("<numeric>")]
    | Annotated[MathGrader, Tag("<math>")]
    | Annotated[JsonGrader, Tag("<json>")]
    | Annotated[SimilarityGrader, Tag("<similarity>")]
    | Annotated[LengthGrader, Tag("<length>")]
    | Annotated[ThinkFormatGrader, Tag("<think_format>")]
    | Annotated[RewardModelGrader, Tag("<reward_model>")]
    | Annotated[JudgeGrader, Tag("<judge>")]
    | Annotated[PythonGrader, Tag("<python>")]
    | Annotated[ClientGrader, Tag("<client>")]
    | Annotated[FormulaGrader, Tag("<formula>")],
    Discriminator(
        _tag,
        custom_error_type="invalid_grader",
        custom_error_message='Give a type, such as "exact", or an object with `type`.',
    ),
]
_NeedsNoSettings = Literal[
    "exact", "contains", "numeric", "math", "json", "similarity", "think_format"
]
Grader = Annotated[
    _Config, BeforeValidator(_expand_type, json_schema_input_type=_NeedsNoSettings | _Config)
]


def with_unique_labels(graders: list[Grader]) -> list[Grader]:
    """Numbers the labels that repeat: `exact`, `exact_2`. Names that the spec gives come first."""
    labels: dict[int, str] = {}
    for index, grader in sorted(enumerate(graders), key=lambda item: item[1].name is None):
        label, number = grader.label, 1
        while label in labels.values():
            number += 1
            label = f"{grader.label[:96]}_{number}"
        labels[index] = label
    return [
        grader if grader.label == labels[i] else grader.model_copy(update={"name": labels[i]})
        for i, grader in enumerate(graders)
    ]


def checked_graders(graders: list[Grader]) -> list[Grader]:
    """Gives each grader a unique label, and checks that formulas name only earlier graders."""
    given, graders = graders, with_unique_labels(graders)
    for index, grader in enumerate(graders):
        if isinstance(grader, ClientGrader) and grader.name != given[index].name:
            raise invalid(f"{index}.name", "An earlier grader has this name. Choose another.")
        earlier = [each.label for each in graders[:index]]
        named = names_in(grader.formula) if isinstance(grader, FormulaGrader) else set()
        for name in sorted(named.difference(earlier)):
            fix = did_you_mean(name, earlier) or " Put one with that `name` earlier in the list."
            raise invalid(f"{index}.formula", f"No grader before it is called '{name}'.{fix}")
    return graders


Graders = Annotated[
    list[Grader], Field(min_length=1, max_length=32), AfterValidator(checked_graders)
]
