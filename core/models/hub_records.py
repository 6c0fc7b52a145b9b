"""What the service remembers about the repositories in the model cache.

The cache does not say who downloaded a file, and other programs may share it. So each repository
has a folder of empty files under TUNERY_HOME, named like its folder in the cache:

restricted           a user's own token was needed to download it
opened-by-<hash>     the hub let this token in when it was last asked
downloaded-<commit>  Tunery downloaded this revision. The file's time is that of its last use

They are files, because the processes that download know nothing of SQL.
"""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from huggingface_hub import constants

from core.protocol.hub import HubUser

RepoType = Literal["model", "dataset"]
# The user is kept in the environment, which the hub's libraries and a job's ranks all read.
_RECORDS, _HAS_OWN_TOKEN, _TOKEN = "HUB_USER_RECORDS", "HUB_USER_HAS_TOKEN", "HF_TOKEN"
_WORKERS_TOKEN = os.environ.get(_TOKEN, "")


def act_for(user: HubUser) -> None:
    """Makes this process, and those that it starts, use the hub as this user."""
    os.environ[_RECORDS] = str(user.records)
    os.environ[_HAS_OWN_TOKEN] = "1" if user.token else ""
    os.environ[_TOKEN] = user.token or _WORKERS_TOKEN


def current_user() -> HubUser | None:
    """Returns the user that this process acts for, or None outside the service."""
    if _RECORDS not in os.environ:
        return None
    token = os.environ[_TOKEN] if os.environ[_HAS_OWN_TOKEN] else None
    return HubUser(records=Path(os.environ[_RECORDS]), token=token)


@dataclass(frozen=True)
class Repository:
    """A repository on the hub, with its folder in the cache and its records."""

    records: Path
    type: RepoType
    name: str

    @classmethod
    def of_folder(cls, records: Path, folder_name: str) -> Self | None:
        """Returns the repository that a folder of the cache holds, if it holds one."""
        types: dict[str, RepoType] = {"models": "model", "datasets": "dataset"}
        prefix, _, name = folder_name.partition("--")
        return cls(records, types[prefix], name.replace("--", "/")) if prefix in types else None

    @property
    def cached(self) -> Path:
        return Path(constants.HF_HUB_CACHE, f"{self.type}s--{self.name.replace('/', '--')}")

    def cached_revisions(self) -> set[str]:
        return {folder.name for folder in self.cached.glob("snapshots/*")}

    @property
    def is_restricted(self) -> bool:
        return self._record("restricted").exists()

    def restrict(self) -> None:
        self._write("restricted")

    def was_opened_by(self, token: str | None) -> bool:
        return self._record(_opened_by(token)).exists()

    def note_answer(self, token: str | None, *, is_open: bool) -> None:
        """Records whether the hub lets a token in. None stands for the worker's token."""
        if is_open:
            self._write(_opened_by(token))
        else:
            self._record(_opened_by(token)).unlink(missing_ok=True)

    def note_download(self, revision: str) -> None:
        self._write(f"downloaded-{revision}")

    def note_use(self, revision: str) -> None:
        with suppress(FileNotFoundError):  # another program downloaded it
            os.utime(self._record(f"downloaded-{revision}"))

    def last_use(self, revision: str) -> float | None:
        """Returns when Tunery last used a revision, or None if Tunery did not download it."""
        try:
            return self._record(f"downloaded-{revision}").stat().st_mtime
        except FileNotFoundError:
            return None

    def forget_download(self, revision: str) -> None:
        self._record(f"downloaded-{revision}").unlink(missing_ok=True)

    def _record(self, name: str) -> Path:
        return self.records / self.cached.name / name

    def _write(self, name: str) -> None:
        self._record(name).parent.mkdir(parents=True, exist_ok=True)
        self._record(name).touch()


def _opened_by(token: str | None) -> str:
    return f"opened-by-{hashlib.sha256(token.encode()).hexdigest() if token else 'worker'}"


@contextmanager
def noting_downloads(name: str, repo_type: RepoType = "model") -> Iterator[None]:
    """Records the revisions that the block adds to the cache, which `tunery prune` may remove."""
    user = current_user()
    repository = user and Repository(user.records, repo_type, name)
    before = repository.cached_revisions() if repository else set()
    try:
        yield
    finally:
        if repository:
            for revision in repository.cached_revisions() - before:
                repository.note_download(revision)
            for revision in before if repo_type == "dataset" else ():  # no plan pins one of them
                repository.note_use(revision)


def note_use(name: str, revision: str) -> None:
    if user := current_user():
        Repository(user.records, "model", name).note_use(revision)
