"""Base classes for what users send and what the service answers."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from core.errors import did_you_mean


class Record(BaseModel):
    """A model whose attribute docstrings become the OpenAPI descriptions."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Section(Record):
    """Part of a request. Unknown fields are refused, with the nearest known name."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        for field in given if isinstance(given, dict) else ():
            if field not in cls.model_fields:
                field = field.encode(errors="backslashreplace").decode()
                mend = did_you_mean(field, cls.model_fields)
                mend = mend or f" Known fields: {', '.join(cls.model_fields)}."
                raise PydanticCustomError(
                    "unknown_field", "Unknown field.{mend}", {"field": field, "mend": mend}
                )
        return given


def invalid(field: str | None, problem: str) -> PydanticCustomError:
    """For a validator to raise. `field` is relative to the section that it validates."""
    problem = problem.encode(errors="backslashreplace").decode()  # it may quote a lone surrogate
    return PydanticCustomError("invalid_value", "{problem}", {"field": field, "problem": problem})
