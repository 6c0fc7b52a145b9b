"""Aliases and their history."""

from tunery.types.base import Result


class Alias(Result):
    name: str
    version: int
    model: str
    job_id: str
    job_name: str | None
    step: int | None
    owner: str
    shared: bool
    created_at: int
    updated_at: int


class AliasVersion(Result):
    version: int
    model: str
    job_id: str
    step: int | None
    restores: int | None
    is_available: bool
    set_by: str
    created_at: int
