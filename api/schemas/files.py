"""The responses about deleting a file."""

from typing import Literal

from api.schemas.jobs import Deleted
from core.spec.base import Record


class FileUsage(Record):
    """Whether jobs have used a file."""

    id: str
    """The file's id."""
    object: Literal["file.usage"] = "file.usage"
    """The kind of object."""
    warning: str | None
    """Which jobs used it, and what they would lose with it. Null if none did."""


class DeletedFile(Deleted):
    """The file is gone, and its disk space is free."""

    warning: str | None = None
    """Which jobs used it, and what they have lost with it. Left out if none did."""
