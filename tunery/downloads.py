"""Downloads files, and gives each its final name only once it is complete and checked."""

import hashlib
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from locket import LockError, lock_file

from tunery.errors import TuneryError
from tunery.transport import Outage, Transport
from tunery.types import ArtifactFile
from tunery.uploads import OnProgress

PARTIAL = ".tunery-partial"
# What transformers and peft choose a model by, when they open a folder.
_MODEL_FILES = re.compile(
    r"(adapter_)?config\.json|(adapter_model|model|pytorch_model)\.(safetensors|bin)(\.index\.json)?"
)


@dataclass(frozen=True)
class Wanted:
    name: str
    bytes: int
    sha256: str
    route: str

    @property
    def partial_name(self) -> str:
        """The name of the partial file. It depends on the hash, so only the same content resumes
        it."""
        return hashlib.sha256(f"{self.sha256} {self.name}".encode()).hexdigest()


def download(
    transport: Transport,
    files: list[Wanted],
    folder: Path,
    overwrite: bool,
    on_progress: OnProgress | None,
) -> None:
    if folder.exists() and not folder.is_dir():
        raise TuneryError(f"{folder} is not a folder. Choose another.", code="file_exists")
    missing = [file for file in files if not _is_whole(_inside(folder, file.name), file)]
    _check_names_are_free(missing, folder, overwrite)
    total = sum(file.bytes for file in files)
    done = total - sum(file.bytes for file in missing)

    def report(size: int) -> None:
        if on_progress:
            on_progress(done + size, total)

    with _staging(folder) as staging:
        parts = {file: _inside(staging, file.partial_name) for file in missing}
        _check_free_space(folder, sum(file.bytes - _size(part) for file, part in parts.items()))
        for file, part in parts.items():
            _fetch_checked(transport, file, part, report)
            done += file.bytes
        # Rename only now, so that the folder never has a config with half of its weights.
        _check_names_are_free(missing, folder, overwrite)
        for file, part in parts.items():
            (folder / file.name).parent.mkdir(parents=True, exist_ok=True)
            part.replace(folder / file.name)


def check_no_other_model(folder: Path, files: list[ArtifactFile]) -> None:
    """Raises if the folder has another model's files, which could be loaded with or for this
    one."""
    there = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
    if stale := sorted(filter(_MODEL_FILES.fullmatch, there - {file.name for file in files})):
        raise TuneryError(
            f"{folder} holds {', '.join(stale)} of another model, which could be loaded in place "
            "of this one. Choose another folder, or delete that model.",
            code="file_exists",
        )


def holds(folder: Path, files: list[ArtifactFile]) -> bool:
    """Returns whether the folder can be read, and has these files with this content."""
    try:
        return all(_is_whole(_inside(folder, file.name), file) for file in files)
    except PermissionError:
        return False


def _is_whole(path: Path, file: Wanted | ArtifactFile) -> bool:
    if not path.is_file() or path.stat().st_size != file.bytes:
        return False
    with path.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest() == file.sha256


def _inside(folder: Path, name: str) -> Path:
    path = folder / name
    if "\0" in name or folder.resolve() not in path.resolve().parents:
        message = f"'{name}' would lie outside {folder}, by its name or by a link there."
        raise TuneryError(message, code="unsafe_path")
    return path


def _check_names_are_free(files: list[Wanted], folder: Path, overwrite: bool) -> None:
    for path in (folder / file.name for file in files):
        if path.exists() and not path.is_file():  # a rename would replace a device or a pipe
            raise TuneryError(f"{path} is not a plain file. Choose another.", code="file_exists")
        if os.path.lexists(path) and not overwrite:
            raise TuneryError(
                f"{path} exists, with other content. Choose another place, or allow overwriting.",
                code="file_exists",
                param="overwrite",
            )


def _check_free_space(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        message = f"The download needs {needed:,} bytes, and {folder} has {free:,} free."
        raise TuneryError(message, code="disk_full")


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    staging = _inside(folder, PARTIAL)
    staging.mkdir(parents=True, exist_ok=True)

    def tidy() -> None:
        with suppress(OSError):  # another download's partial files may be there
            (staging / "lock").unlink(missing_ok=True)
            staging.rmdir()

    try:
        with lock_file(_inside(staging, "lock"), timeout=0):
            yield staging
            tidy()
        if sys.platform == "win32":  # it deletes no file that is open, whether ours or another's
            tidy()
    except LockError:
        message = f"Another download is writing to {folder}. Wait for it to end."
        raise TuneryError(message, code="download_running") from None


def _fetch_checked(
    transport: Transport, file: Wanted, part: Path, report: Callable[[int], None]
) -> None:
    for _ in range(2):  # what an earlier run left may be damaged
        _fetch(transport, file, part, report)
        if _is_whole(part, file):
            return
        part.unlink()
    raise TuneryError(
        f"{file.name} arrived twice with the wrong SHA-256, and was not kept. The service's copy "
        "may be damaged: tell its operator.",
        code="checksum_mismatch",
    )


def _fetch(transport: Transport, file: Wanted, part: Path, report: Callable[[int], None]) -> None:
    outage = Outage(transport)
    with part.open("ab") as content:
        while (start := content.tell()) < file.bytes:
            headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
            try:
                with transport.open("GET", file.route, headers=headers) as answer:
                    if answer.status_code != 206:  # a proxy may ignore the range
                        content.truncate(content.seek(0))
                    for chunk in answer.iter_bytes():
                        content.write(chunk)
                        report(content.tell())
                break
            except TuneryError as error:
                if content.tell() > start:
                    outage.end()
                outage.sit_out(error)
        content.flush()
        os.fsync(content.fileno())


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
