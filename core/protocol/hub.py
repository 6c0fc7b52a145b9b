"""Tells a worker's child process on whose behalf it uses the Hugging Face Hub."""

from pathlib import Path

from pydantic import BaseModel, Field


class HubUser(BaseModel):
    """A user's access to the hub. It is sent beside a task, since tasks are written to disk."""

    records: Path  # the folder that `core.models.hub_records` keeps
    token: str | None = Field(None, repr=False)  # None if the worker's own token is to be used
