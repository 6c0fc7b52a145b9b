"""The base classes of requests and responses."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator
from pydantic_core import PydanticCustomError

from core.errors import did_you_mean
from core.fixes import fixes_of
from core.spec import other_tools


class Record(BaseModel):
    """A model whose attribute docstrings become the OpenAPI descriptions."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Section(Record):
    """Part of a request. An unknown field is refused, and the error offers the nearest name."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_fields(cls, given: Any) -> Any:
        if isinstance(given, dict) and (unknown := cls._unknown_fields(given)):
            context = {"field": _printable(unknown[0]), "fix": cls._fix_for(unknown)}
            raise PydanticCustomError("unknown_field", "Unknown field. {fix}", context)
        return given

    @classmethod
    def _unknown_fields(cls, given: dict[str, Any]) -> list[str]:
        return [field for field in given if field not in cls.model_fields]

    @classmethod
    def _fix_for(cls, unknown: list[str]) -> str:
        """Returns what to write in place of the first unknown field."""
        nearest = did_you_mean(_printable(unknown[0]), cls.model_fields).strip()
        return nearest or f"Known fields: {', '.join(cls.model_fields)}."


class SpecSection(Section):
    """Part of a job spec. The error for another tool's setting says which of ours to use."""

    @classmethod
    def _fix_for(cls, unknown: list[str]) -> str:
        return other_tools.advice_on(unknown) or super()._fix_for(unknown)


def invalid(field: str | None, problem: str) -> PydanticCustomError:
    """Returns the error for a validator to raise. `field` is relative to the validated section."""
    context = {"field": field, "problem": _printable(problem), "fixes": fixes_of([problem])}
    return PydanticCustomError("invalid_value", "{problem}", context)


def _printable(text: str) -> str:
    """Escapes lone surrogates, which JSON can hold but UTF-8 cannot."""
    return text.encode(errors="backslashreplace").decode()
