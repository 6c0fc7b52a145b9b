"""Uploads, artifacts and checkpoints."""

from tunery.types.base import Result


class File(Result):
    id: str
    filename: str
    purpose: str
    bytes: int
    sha256: str
    owner: str
    shared: bool
    created_at: int


class ArtifactFile(Result):
    name: str
    bytes: int
    sha256: str


class Artifact(Result):
    name: str
    path: str
    bytes: int
    files: list[ArtifactFile]
    created_at: int


class Checkpoint(Result):
    id: str
    name: str
    step: int
    tag: str | None
    is_best: bool
    bytes: int
    created_at: int
