"""OpenAI's graders, and their translation into a Tunery grader set that scores the same."""

import itertools
from collections.abc import Collection
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    field_validator,
    model_validator,
)

from api.openai.grader_templates import Name, Template, native
from api.openai.model_graders import LabelModel, ScoreModel
from core.errors import did_you_mean
from core.spec.base import invalid
from core.spec.chat import OpenAiSection
from core.spec.formula import FormulaError, names_in, work_out
from core.spec.graders import WordMetric
from core.store.tables import Json

_MOST_CORNERS = 256
_OPERATIONS: dict[str, Json] = {
    "eq": {"type": "exact"},
    "ne": {"type": "exact", "invert": True},
    "like": {"type": "contains"},
    "ilike": {"type": "contains", "ignore_case": True},
}
_NOT_HONOURED = {
    "python": "Code in a request never runs. Have the operator install it as a plug-in, and use it",
}


class _Comparison(OpenAiSection):
    name: Name = "grader"
    """Its name in metrics."""
    input: Template
    """The text to grade, such as `{{sample.output_text}}`."""
    reference: Template
    """The text to grade it against, such as `{{item.answer}}`."""

    def tunery_graders(self, endpoints: Collection[str] = ()) -> list[Json]:
        texts = {"input": native(self.input), "reference": native(self.reference)}
        return [self._scoring() | texts | {"name": self.name}]

    def shown(self) -> Json:
        return self.model_dump(exclude_none=True)

    @property
    def has_threshold(self) -> bool:
        return "pass_threshold" in self.model_fields_set

    def _scoring(self) -> Json:
        raise NotImplementedError

    @model_validator(mode="after")
    def _check_reads_the_answer(self) -> Self:
        if "{@" not in native(self.input) + native(self.reference):
            raise invalid("input", "Neither side reads the answer. Use {{sample.output_text}}.")
        return self


class StringCheck(_Comparison):
    """Scores 1 or 0 by comparing two texts, ignoring the white space around them."""

    type: Literal["string_check"]
    """The kind of grader."""
    operation: Literal["eq", "ne", "like", "ilike"]
    """`eq`: equal. `ne` (or `neq`): not equal. `like`: `input` contains `reference`. `ilike`: the
    same, ignoring case."""

    def _scoring(self) -> Json:
        return _OPERATIONS[self.operation]

    @field_validator("operation", mode="before")
    @classmethod
    def _take_the_guides_spelling(cls, operation: Any) -> Any:
        return "ne" if operation == "neq" else operation


class TextSimilarity(_Comparison):
    """Scores how similar two texts are, from 0 to 1, ignoring case."""

    type: Literal["text_similarity"]
    """The kind of grader."""
    evaluation_metric: Literal["fuzzy_match", WordMetric]
    """As in the `similarity` grader."""
    pass_threshold: float | None = None
    """The pass mark in OpenAI's evals. It does not change the reward, and a job warns of that."""

    def _scoring(self) -> Json:
        return {"type": "similarity", "metric": self.evaluation_metric.removesuffix("_match")}

    @field_validator("evaluation_metric", mode="before")
    @classmethod
    def _refuse_cosine(cls, metric: Any) -> Any:
        if metric == "cosine":
            raise invalid(None, "cosine needs an embedding model. Use fuzzy_match or rouge_l.")
        return metric


def _tag(given: Any) -> str:
    """Returns the union tag of a grader. Its angle brackets keep it out of errors' field paths."""
    return f"<{given.get('type') if isinstance(given, dict) else getattr(given, 'type', None)}>"


def _one_of(*types: str) -> BeforeValidator:
    def check(given: Any) -> Any:
        asked = str(given.get("type") if isinstance(given, dict) else None)[:80]
        if asked in _NOT_HONOURED:
            fix = f"{_NOT_HONOURED[asked]} with POST /v1/jobs."
            raise invalid("type", f"A {asked} grader cannot be honoured. {fix}")
        if asked not in types:
            raise invalid("type", f"Give a grader whose type is one of {', '.join(types)}.")
        return given

    return BeforeValidator(check)


_SINGLE_TYPES = ("string_check", "text_similarity", "score_model", "label_model")
_Single = (
    Annotated[StringCheck, Tag("<string_check>")]
    | Annotated[TextSimilarity, Tag("<text_similarity>")]
    | Annotated[ScoreModel, Tag("<score_model>")]
    | Annotated[LabelModel, Tag("<label_model>")]
)
_Part = Annotated[_Single, Discriminator(_tag), _one_of(*_SINGLE_TYPES)]


class Multi(OpenAiSection):
    """Arithmetic over other graders' scores."""

    type: Literal["multi"]
    """The kind of grader."""
    name: Name = "multi"
    """Its name in metrics."""
    graders: dict[Name, _Part] = Field(min_length=1, max_length=31)
    """The graders to combine, each under the name that the formula uses for it."""
    calculate_output: str = Field(min_length=1, max_length=2000)
    """As in the `formula` grader."""

    def tunery_graders(self, endpoints: Collection[str] = ()) -> list[Json]:
        parts = [
            part.tunery_graders(endpoints)[0] | {"name": key, "weight": 0}
            for key, part in self.graders.items()
        ]
        return [*parts, {"type": "formula", "formula": self.calculate_output, "name": self.name}]

    def shown(self) -> Json:
        """Returns the grader for a response, with its first part in `graders`.

        The client types `graders` as a single grader, and its strict mode refuses a map.
        """
        parts = {key: part.shown() for key, part in self.graders.items()}
        first = next(iter(parts.values()))
        return self.model_dump() | {"graders": first, "graders_by_name": parts}

    @property
    def has_threshold(self) -> bool:
        return any(part.has_threshold for part in self.graders.values())

    @model_validator(mode="before")
    @classmethod
    def _take_the_clients_form(cls, given: Any) -> Any:
        fields = dict(given)
        parts, by_name = fields.get("graders"), fields.pop("graders_by_name", None)
        if isinstance(by_name, dict) and by_name:
            if parts and parts not in by_name.values():
                raise invalid(
                    "graders", "`graders_by_name` is read in its place, and differs. Leave one out."
                )
            parts = by_name
        if isinstance(parts, dict) and isinstance(parts.get("type"), str):
            parts = {str(parts.get("name", "grader")): parts}
        return fields | {"graders": parts}

    @field_validator("calculate_output")
    @classmethod
    def _check_formula(cls, formula: str, info: Any) -> str:
        try:
            names, known = names_in(formula), info.data.get("graders")
            if not names:
                raise invalid(None, "It names no grader, so every answer would score the same.")
            for name in sorted(names.difference(known)) if known else ():
                fix = did_you_mean(name, known) or f" Its keys: {', '.join(known)}."
                raise invalid(None, f"`graders` has no '{name}'.{fix}")
            # Try each mix of 0s and 1s now. Completions will get these scores, and an error in the
            # formula would then fail the job.
            corners = itertools.product((0.0, 1.0), repeat=len(names))
            for scores in [*itertools.islice(corners, _MOST_CORNERS), [1.0] * len(names)]:
                work_out(formula, dict(zip(sorted(names), scores, strict=True)))
        except FormulaError as error:
            raise invalid(None, str(error)) from None
        return formula


Grader = Annotated[
    _Single | Annotated[Multi, Tag("<multi>")],
    Discriminator(_tag),
    _one_of(*_SINGLE_TYPES, "multi"),
]
