"""Checks whether a completion is JSON, and whether it fits a schema."""

import json
import math
import re
from collections.abc import Callable, Hashable, Iterator
from fractions import Fraction
from typing import Any

from core.graders.answer import Answer
from core.spec.graders import JsonGrader

MAX_DEPTH = 64  # fixed, since the depth at which Python gives up varies with the caller's stack
_FENCED = re.compile(r"```(?:json)?[ \t\r]*+\n(.*)```", re.DOTALL | re.IGNORECASE)


def valid_json(
    grader: JsonGrader, answer: Answer, fits: Callable[[Any], bool] = lambda _: True
) -> float:
    try:
        value = parse_json(answer.text, allow_code_fence=grader.allow_code_fence)
    except ValueError:
        return 0.0
    return float(fits(value))


def parse_json(text: str, *, allow_code_fence: bool) -> Any:
    """Returns the value of strict JSON. Raises ValueError for anything else."""
    if allow_code_fence and (fenced := _FENCED.fullmatch(text)):
        text = fenced[1]
    try:
        value = json.loads(text, parse_constant=_finite, parse_float=_finite, parse_int=_integer)
        if _is_shallow(value):
            return value
    except RecursionError:
        pass
    raise ValueError("The JSON is nested too deep.")


def schema_test(schema: dict[str, Any]) -> Callable[[Any], bool]:
    """Returns a function that says whether a value fits the JSON schema."""
    # Slow to import, and few jobs need it.
    import jsonschema
    import referencing

    def multiple_of(validator: Any, step: float, value: Any, _: Any) -> Iterator[Exception]:
        """Checks `multipleOf` exactly. With jsonschema's floats, 0.07 is no multiple of 0.01."""
        if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
            yield jsonschema.ValidationError("not a multiple")

    def unique_items(validator: Any, asked: bool, value: Any, _: Any) -> Iterator[Exception]:
        """Checks `uniqueItems` by hashing, since jsonschema compares every pair of objects."""
        if asked and isinstance(value, list) and len(set(map(comparable, value))) < len(value):
            yield jsonschema.ValidationError("not unique")

    draft = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    draft = jsonschema.validators.extend(
        draft, {"multipleOf": multiple_of, "uniqueItems": unique_items}
    )
    # A $ref to a root with $schema would go back to the library's own class.
    schema = {keyword: value for keyword, value in schema.items() if keyword != "$schema"}
    return draft(schema, registry=referencing.Registry()).is_valid  # empty: fetches no URLs


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _integer(text: str) -> int:
    _finite(text)
    return int(text)


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            inner
            for outer in level
            if isinstance(outer, dict | list)
            for inner in (outer.values() if isinstance(outer, dict) else outer)
        ]
    return not any(isinstance(item, dict | list) for item in level)


def comparable(value: Any) -> Hashable:
    """Returns a form that is equal for equal JSON: the order of keys is lost, and true is not 1."""
    if isinstance(value, dict):
        return frozenset((key, comparable(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("array", *map(comparable, value))
    return ("boolean", value) if isinstance(value, bool) else value
