"""The request and response bodies for aliases."""

from typing import Any, Literal

from pydantic import ConfigDict, Field, model_validator

from core.spec.base import Record, Section
from core.spec.storable import check_storable


class AliasTarget(Section):
    """What an alias is to point at."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"model": "job-…"}]})

    model: str = Field(min_length=1, max_length=1000)
    """A job that has succeeded, or a checkpoint. Another alias stands for its present target."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_cannot_be_stored(cls, given: Any) -> Any:
        check_storable(given)
        return given


class Rollback(Section):
    """The version that an alias is to go back to."""

    version: int | None = Field(None, ge=1, le=10**9)
    """A version from its history. By default, the one before its present model was first set."""


class _Target(Record):
    version: int
    """The count of the alias's changes, from 1."""
    model: str
    """The id of the job or the checkpoint."""
    job_id: str
    """That job, or the checkpoint's."""
    step: int | None
    """The checkpoint's step. Null for a job's result."""


class AliasView(_Target):
    """A stable name for a job or a checkpoint."""

    id: str
    """The same as `name`, for `after`."""
    object: Literal["alias"] = "alias"
    """The kind of object."""
    name: str
    """Give this wherever a model or a job is named."""
    job_name: str | None
    """The job's name, if the caller may see the job."""
    owner: str
    """Who made it. Only they or an admin may change it."""
    shared: bool
    """Whether its job is shared, so that the whole team may use it."""
    created_at: int
    """When it was made."""
    updated_at: int
    """When it was last moved."""


class AliasVersionView(_Target):
    """One change of an alias."""

    id: str
    """The version as text, for `after`."""
    object: Literal["alias_version"] = "alias_version"
    """The kind of object."""
    restores: int | None
    """For a rollback, the version that it went back to."""
    is_available: bool
    """Whether the model still exists and the caller may see it, as a rollback needs."""
    set_by: str
    """Who made the change."""
    created_at: int
    """When it was made."""


class ResolvedAlias(Record):
    """What an alias in a spec stood for when the job was submitted."""

    param: str
    """The field that named it, such as `model`."""
    alias: str
    """Its name."""
    version: int
    """Its version then."""
    model: str
    """The id of the job or the checkpoint, which the stored spec has in its place."""
