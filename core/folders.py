"""Writes and checks folders with manifests, publishes them atomically, and restricts paths."""

import hashlib
import os
import shutil
from pathlib import Path

from core.errors import TuneryError
from core.protocol.tasks import Manifest

MANIFEST = "manifest.json"


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def flush(path: Path) -> None:
    """Flushes a file's bytes, or a folder's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def seal(folder: Path) -> Manifest:
    """Writes the folder's manifest and flushes every file, so that a power cut cannot damage it."""
    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path != folder / MANIFEST:
            # safetensors writes mode 0600, which another user's inference server could not read.
            path.chmod(folder.stat().st_mode & 0o666)
            flush(path)
            entry = Manifest.File(bytes=path.stat().st_size, sha256=sha256_of(path))
            files[path.relative_to(folder).as_posix()] = entry
    manifest = Manifest(files=files)
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=1))
    flush(folder / MANIFEST)
    flush(folder)
    return manifest


def read_manifest(folder: Path) -> Manifest:
    return Manifest.model_validate_json((folder / MANIFEST).read_bytes())


def find_damage(folder: Path) -> str | None:
    """Describes the first difference from the folder's manifest, or returns None if it matches."""
    try:
        manifest = read_manifest(folder)
    except (OSError, ValueError):
        return f"{MANIFEST} is missing or unreadable"
    for name, expected in manifest.files.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if sha256_of(folder / name) != expected.sha256:
            return f"{name} does not match its checksum"
    return None


def is_complete(folder: Path) -> bool:
    """Returns whether every file in the manifest exists at its size, without reading the files."""
    try:
        files = read_manifest(folder).files
        return all((folder / name).stat().st_size == file.bytes for name, file in files.items())
    except (FileNotFoundError, ValueError):
        return False


def publish(staged: Path, destination: Path) -> None:
    """Moves a finished file or folder into place atomically, replacing a dead attempt's
    leftovers."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    remove(destination)
    staged.rename(destination)
    flush(destination.parent)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def inside_roots(name: str, roots: list[Path], setting: str, param: str | None = None) -> Path:
    """Returns the real path of `name`. Raises unless it exists under one of the allowed `roots`."""
    path = Path(name).resolve()
    if not Path(name).is_absolute() or not any(path.is_relative_to(root) for root in roots):
        allowed = ", ".join(map(str, roots)) or "none"
        raise TuneryError(
            f"'{name}' is not an absolute path under {setting} (its folders: {allowed}). "
            "Move it there, or ask the operator to add its folder.",
            code="path_not_allowed",
            param=param,
        )
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a name that is too long)
        raise TuneryError(
            f"'{name}' does not exist on the worker. Check the path.", code="not_found", param=param
        )
    return path
