"""The environment with which the model takes turns in multi-turn RL."""

import json
from datetime import datetime
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from core.spec.base import Record, Section, invalid

ENVIRONMENT_LABEL = "environment"  # the name of its own rewards among the graders' scores
TOKENS_FOR_EACH_RESULT = 128
MAX_TOOL_CHARACTERS = 200_000
# Why an episode ended. Each but `done` is the name of the limit that it reached.
Ending = Literal["done", "max_turns", "max_new_tokens", "max_tokens", "max_seconds"]


class EnvironmentSpec(Section):
    """What answers the model between its turns: a list of Python functions that it may call as
    tools, or a class with `reset(row)` and `step(message)`."""

    type: Literal["client", "python"]
    """`client` runs the environment in your own process, and `python` as an operator's plug-in."""
    name: str | None = Field(None, pattern=r"^[A-Za-z0-9_.-]{1,100}$")
    """For `client`, the name under which your process serves it."""
    plugin: str | None = Field(None, min_length=1, max_length=100)
    """For `python`, an entry point in the group `tunery.graders`, or a file in
    `TUNERY_GRADER_ROOTS` without its `.py`."""
    args: dict[str, Any] = {}
    """Keyword arguments for the class."""
    tools: list[dict[str, Any]] = Field([], max_length=128)
    """The definitions of the tools that the prompt offers, as in OpenAI's API. The plan reads them
    from a plug-in, and `tunery train --environment` from your file. A row that lists its own tools
    offers those instead."""
    max_turns: int = Field(5, ge=1, le=200)
    """The most completions in an episode."""
    max_tokens: int | None = Field(None, ge=2, le=2**24)
    """The most tokens that the model and the environment together add to a row's prompt. If null,
    each turn counts `max_new_tokens` and 128 more."""
    max_seconds: float = Field(60.0, gt=0, le=3600)
    """The most time that the environment may take over one episode. Sampling does not count."""
    limit_penalty: float = Field(0.0, ge=0, le=1e6)
    """Subtracted from the reward of an episode that a limit ended."""
    concurrency: int = Field(64, ge=1, le=1024)
    """The most calls that the environment runs at once."""
    repeatable: Literal["auto", True, False] = "auto"
    """Sample episodes in two fixed halves, so that the order in which tools return cannot change
    the result. If false, each episode goes on as soon as its tool returns, which is faster. `auto`
    is true on a CPU, and false on a GPU, where any two runs differ by rounding."""

    @property
    def label(self) -> str:
        return self.name or self.plugin or ""

    @field_validator("tools")
    @classmethod
    def _check_size(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if len(json.dumps(tools)) > MAX_TOOL_CHARACTERS:
            raise invalid(None, f"They have over {MAX_TOOL_CHARACTERS:,} characters. Shorten them.")
        return tools

    @model_validator(mode="after")
    def _check_is_named(self) -> Self:
        needed, other = ("name", "plugin") if self.type == "client" else ("plugin", "name")
        if getattr(self, other) is not None:
            raise invalid(other, f"With the type `{self.type}`, give `{needed}` instead.")
        if getattr(self, needed) is None:
            raise invalid(needed, f"With the type `{self.type}`, this field is required.")
        return self


class EnvironmentPlan(Record):
    """What the plan found out about a job's environment."""

    tools: list[dict[str, Any]]
    """The tools that a prompt offers, unless its row lists its own."""
    planned_at: datetime
    """The time that a chat template gets if it writes the date. It stays the same for the whole
    job, so that a resumed job has the same prompts."""
