"""The base of every result, and errors."""

from typing import Any

from pydantic import BaseModel, ConfigDict


class Result(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class Fix(Result):
    """A setting that a message proposes. `quote` is the part of the message that proposes it."""

    field: str
    value: Any = None
    quote: str


class Error(Result):
    message: str
    code: str
    param: str | None = None
    fixes: list[Fix] = []
