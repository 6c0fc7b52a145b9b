"""Graders: the ways to score an answer, told apart by `type`."""

import functools
import json
import math
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, cast

import regex
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)
from pydantic_core import PydanticCustomError

from core.errors import did_you_mean
from core.spec.base import Record, Section

MAX_SCHEMA_CHARACTERS = 200_000
_QUICK_SCHEMA_CHARACTERS = 5_000
_QUICK_PATTERN_NODES = 20_000
_REFERENCE_PART = re.compile(r"\{\{|\}\}|\{(?P<column>[^{}]+)\}|[{}]")
# Escapes come first, so that \p{L} and \{ are not taken for columns. Nor is a count, as in \d{3}.
_PATTERN_PART = re.compile(r"\\[pPN]\{[^{}]*\}|\\.|\{(?P<column>[^\W\d][\w .-]*)\}", re.DOTALL)


def fill_reference(template: str, column: Callable[[str], str]) -> str:
    """Put each column's text in its place. A name is only ever a name, unlike in `str.format`."""

    def fill(part: re.Match[str]) -> str:
        if len(part[0]) == 1:
            raise _invalid("A brace stands alone. Write {name} for a column, {{ or }} for a brace.")
        return column(part["column"]) if part["column"] else part[0][0]

    return _REFERENCE_PART.sub(fill, template)


def fill_pattern(template: str, column: Callable[[str], str]) -> str:
    """Put each column's text in its place, to be matched letter for letter."""

    def fill(part: re.Match[str]) -> str:
        return f"(?:{regex.escape(column(part['column']))})" if part["column"] else part[0]

    return _PATTERN_PART.sub(fill, template)


def _checked_reference(template: str) -> str:
    fill_reference(template, str)
    return template


Reference = Annotated[
    str, Field(min_length=1, max_length=10_000), AfterValidator(_checked_reference)
]


class _Grader(Section):
    type: str
    weight: float = Field(1.0, ge=-1e6, le=1e6)
    """The reward is the sum of each score times its weight. A negative weight is a penalty."""
    name: str | None = Field(None, min_length=1, max_length=100, pattern=r"^\P{Cc}+$")
    """Its name in metrics. Null is the type, or the plug-in's name, numbered if that repeats."""

    @property
    def label(self) -> str:
        return self.name or self.type


class ComparingGrader(_Grader):
    reference: Reference | None = None
    """What to compare with: text in which `{name}` is the row's column of that name, and `{{` and
    `}}` are braces. Null is the row's own reply."""


class ExactGrader(ComparingGrader):
    """1 if the answer is the reference, apart from white space around them."""

    type: Literal["exact"]
    """The grader."""
    ignore_case: bool = False
    """Take upper and lower case as equal."""


class ContainsGrader(ComparingGrader):
    """1 if the reference stands anywhere in the answer."""

    type: Literal["contains"]
    """The grader."""
    ignore_case: bool = False
    """Take upper and lower case as equal."""


class RegexGrader(_Grader):
    """1 if a regular expression matches the answer."""

    type: Literal["regex"]
    """The grader."""
    pattern: str = Field(min_length=1, max_length=10_000)
    """In the syntax of Python's `regex` package. `{name}` matches the text of the row's column of
    that name, and `{reference}` the row's own reply."""
    full_match: bool = False
    """The whole answer must match, and not only a part."""
    ignore_case: bool = False
    """Take upper and lower case as equal."""
    timeout_seconds: float = Field(2.0, ge=0.01, le=60)
    """Processor time for one answer. A pattern that takes longer fails the job."""

    @field_validator("pattern")
    @classmethod
    def _check_pattern(cls, template: str) -> str:
        if _compiles_quickly(template) and (problem := pattern_problem(template)):
            raise _invalid(problem)
        return template


class NumericGrader(ComparingGrader):
    """1 if the answer's final number is the reference's. Both are read alike: the number after
    `####` or in `\\boxed{}`, else the last one."""

    type: Literal["numeric"]
    """The grader."""
    tolerance: float = Field(0.0, ge=0)
    """The numbers may differ by this much."""
    relative_tolerance: float = Field(0.0, ge=0)
    """Or by this share of the reference."""
    require_marker: bool = False
    """Only a number after `####` or in `\\boxed{}` counts as the answer."""


class JsonGrader(_Grader):
    """1 if the answer is JSON, and fits the schema if there is one."""

    type: Literal["json"]
    """The grader."""
    json_schema: dict[str, Any] | None = None
    """A JSON Schema: draft 2020-12, unless `$schema` names another. A `$ref` is never fetched."""
    allow_code_fence: bool = False
    """The JSON may stand in one Markdown code block, with nothing around it."""
    timeout_seconds: float = Field(10.0, ge=0.01, le=60)
    """Processor time to check one answer against the schema. Taking longer fails the job."""

    @field_validator("json_schema")
    @classmethod
    def _check_schema(cls, schema: dict[str, Any] | None) -> dict[str, Any] | None:
        if schema is None:
            return None
        try:
            text = json.dumps(schema, allow_nan=False)
        except (ValueError, RecursionError):
            raise _invalid("Holds a number that is not finite, or is nested too deep.") from None
        if len(text) > MAX_SCHEMA_CHARACTERS:
            raise _invalid(f"Longer than {MAX_SCHEMA_CHARACTERS:,} characters. Shorten it.")
        if len(text) <= _QUICK_SCHEMA_CHARACTERS and (problem := schema_problem(text)):
            raise _invalid(problem)
        return schema


class SimilarityGrader(ComparingGrader):
    """How near the answer's text is to the reference, from 0 to 1."""

    type: Literal["similarity"]
    """The grader."""
    metric: Literal["fuzzy", "rouge_1", "rouge_2", "rouge_l"] = "fuzzy"
    """An F1 score: of the longest common subsequence of characters (`fuzzy`) or of words
    (`rouge_l`), or of shared words (`rouge_1`) or pairs of words (`rouge_2`)."""
    ignore_case: bool = True
    """Take upper and lower case as equal."""


class LengthGrader(_Grader):
    """1 if the length is within bounds."""

    type: Literal["length"]
    """The grader."""
    unit: Literal["tokens", "characters"] = "tokens"
    """`tokens` counts all that was sampled, thinking included; `characters` the answer alone."""
    min: int | None = Field(None, ge=0, le=10**9)
    """The shortest length that scores 1."""
    max: int | None = Field(None, ge=0, le=10**9)
    """The longest length that scores 1. With it, an answer that was cut off scores 0."""
    margin: int = Field(0, ge=0, le=10**9)
    """Beyond a bound the score falls evenly to 0 over this many units."""

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if not self.min and self.max is None:
            raise _invalid("Every length would score 1. Give `min`, `max` or both.", "max")
        if self.max is not None and self.max < (self.min or 0):
            raise _invalid("This is below `min`. Raise it, or lower `min`.", "max")
        return self


class ThinkFormatGrader(_Grader):
    """1 for one `<think>` block with text in it, at the start, and then an answer."""

    type: Literal["think_format"]
    """The grader."""


class RewardModelGrader(_Grader):
    """The score that a reward model gives to the prompt and the answer."""

    type: Literal["reward_model"]
    """The grader."""
    model: str = Field(min_length=1, max_length=1000)
    """The id of a `reward` job or of its checkpoint, a hub id, or a folder under
    `TUNERY_MODEL_ROOTS`."""
    revision: str | None = Field(None, min_length=1, max_length=200)
    """A branch, tag or commit of a hub `model`."""


class PythonGrader(_Grader):
    """The score from a plug-in that the operator installed. Code in a request never runs."""

    type: Literal["python"]
    """The grader."""
    plugin: str = Field(min_length=1, max_length=80, pattern=r"^\P{Cc}+$")
    """An entry point in the group `tunery.graders`, or a file in `TUNERY_GRADER_ROOTS` without its
    `.py`."""
    args: dict[str, Any] = {}
    """Keyword arguments for the plug-in."""
    timeout_seconds: float = Field(60.0, ge=0.01, le=3600)
    """Time on the clock for one answer. A plug-in that takes longer fails the job."""

    @property
    def label(self) -> str:
        return self.name or self.plugin


def _invalid(problem: str, field: str | None = None) -> PydanticCustomError:
    problem = problem.encode(errors="backslashreplace").decode()
    return PydanticCustomError("invalid_value", "{problem}", {"field": field, "problem": problem})


def _compiles_quickly(pattern: str) -> bool:
    """`regex` unrolls repeats, so a short pattern can fill the memory. This is an upper bound."""
    if re.search(r"\(\?[\w-]*x", pattern):  # comments may split a count
        return False
    counts = [int(count[:9]) + 1 for count in re.findall(r"\{0*([0-9]+)", pattern)]
    return len(pattern) * math.prod(counts) * 2 ** pattern.count("+") <= _QUICK_PATTERN_NODES


def pattern_problem(template: str) -> str | None:
    try:
        regex.compile(fill_pattern(template, str), cache_pattern=False)
    except (MemoryError, RecursionError):
        return "The pattern is too large to compile. Use smaller counts, and less nesting."
    except Exception as error:  # flags that clash are not a regex.error
        return f"Not a regular expression: {error}. Mend the pattern."
    return None


@functools.lru_cache(maxsize=256)  # a spec is validated again whenever its job is read
def schema_problem(text: str) -> str | None:
    # Slow to import, and few jobs need it.
    import jsonschema

    schema = json.loads(text)
    draft: Any = jsonschema.Draft202012Validator
    try:
        if "$schema" in schema:
            draft = jsonschema.validators.validator_for(schema, default=cast(Any, None))
        if draft is None:
            return "`$schema` names no known draft. Leave it out to get draft 2020-12."
        draft.check_schema(schema)
        return _reference_problem(schema)
    except jsonschema.SchemaError as error:
        return f"Not a JSON Schema: at {error.json_path[:200]}, {error.message[:300]}. Mend it."
    except Exception as error:  # such as an $id that is no URI, or too much nesting
        return f"Not a usable JSON Schema: {str(error)[:300]}. Mend it."


def _reference_problem(schema: dict[str, Any]) -> str | None:
    import referencing.exceptions
    import referencing.jsonschema

    root = referencing.Resource.from_contents(schema, referencing.jsonschema.DRAFT202012)
    pending = [(root, referencing.Registry().resolver_with_root(root))]
    while pending:
        part, resolver = pending.pop()
        for keyword in ("$ref", "$dynamicRef"):
            if isinstance(part.contents, dict) and keyword in part.contents:
                try:
                    resolver.lookup(part.contents[keyword])
                except referencing.exceptions.Unresolvable:
                    return (
                        f"The {keyword} '{part.contents[keyword][:200]}' is not in this schema, "
                        "and none is ever fetched. Put what it names under `$defs`."
                    )
        pending += [(inner, resolver.in_subresource(inner)) for inner in part.subresources()]
    return None


_TYPES = (
    "exact", "contains", "regex", "numeric", "json", "similarity", "length", "think_format",
    "reward_model", "python",
)  # fmt: skip


def _expand_type(given: Any) -> Any:
    given = {"type": given} if isinstance(given, str) else given
    if isinstance(given, dict) and given.get("type") not in _TYPES:
        known = f" Use one of {', '.join(_TYPES)}."
        if not isinstance(asked := given.get("type"), str):
            raise _invalid(f"A grader needs a type.{known}", "type")
        asked = asked[:80]
        raise _invalid(f"'{asked}' is not known.{did_you_mean(asked, _TYPES) or known}", "type")
    return given


def _tag(given: Any) -> str:
    """In angle brackets, which keeps it out of the path of a field in errors."""
    return f"<{given.get('type') if isinstance(given, dict) else getattr(given, 'type', None)}>"


_Config = Annotated[
    Annotated[ExactGrader, Tag("<exact>")]
    | Annotated[ContainsGrader, Tag("<contains>")]
    | Annotated[RegexGrader, Tag("<regex>")]
    | Annotated[NumericGrader, Tag("<numeric>")]
    | Annotated[JsonGrader, Tag("<json>")]
    | Annotated[SimilarityGrader, Tag("<similarity>")]
    | Annotated[LengthGrader, Tag("<length>")]
    | Annotated[ThinkFormatGrader, Tag("<think_format>")]
    | Annotated[RewardModelGrader, Tag("<reward_model>")]
    | Annotated[PythonGrader, Tag("<python>")],
    Discriminator(
        _tag,
        custom_error_type="invalid_grader",
        custom_error_message='Give a type, such as "exact", or an object with `type`.',
    ),
]
_NeedsNoSettings = Literal["exact", "contains", "numeric", "json", "similarity", "think_format"]
Grader = Annotated[
    _Config, BeforeValidator(_expand_type, json_schema_input_type=_NeedsNoSettings | _Config)
]


def with_unique_labels(graders: list[Grader]) -> list[Grader]:
    """A label that repeats gets a number: `exact`, `exact_2`. Given names have first choice."""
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


Graders = Annotated[
    list[Grader], Field(min_length=1, max_length=32), AfterValidator(with_unique_labels)
]


class TrialMessage(Section):
    """One turn of a prompt."""

    role: Literal["system", "user", "assistant", "tool"]
    """Who speaks."""
    content: str = Field(max_length=1_000_000)
    """What is said."""


_Prompt = Annotated[
    Annotated[str, Field(max_length=1_000_000), Tag("<text>")]
    | Annotated[list[TrialMessage], Field(max_length=1000), Tag("<messages>")],
    Discriminator(lambda given: "<messages>" if isinstance(given, list) else "<text>"),
]


class GraderTrial(Section):
    """Graders, and a sample answer to try them on."""

    graders: Graders
    """As in a job's `algorithm.graders`."""
    completion: str = Field(max_length=1_000_000)
    """What a model might write, thinking included."""
    prompt: _Prompt | None = None
    """The user's text, or messages. Reward models and plug-ins read it."""
    reference: str | None = Field(None, max_length=1_000_000)
    """The row's own reply."""
    columns: dict[str, Any] = {}
    """The row's other columns."""
    tokens: int | None = Field(None, ge=0, le=10**9)
    """The completion's length in tokens, for a `length` grader that counts them."""
    opened_thinking: bool = False
    """The chat template ends the prompt with `<think>`, so the completion starts inside it."""


class GraderTrialResult(Record):
    """What graders made of a sample answer."""

    reward: float
    """The weighted sum of the scores."""
    scores: dict[str, float]
    """Each grader's score, by name, before its weight."""
    answer: str
    """What the graders saw: the completion without its thinking."""
