"""Fingerprints, which pin a model in a folder as a commit pins one on the hub."""

import hashlib
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from core.folders import sha256_of

log = logging.getLogger(__name__)
SMALLEST_CACHED_BYTES = 8 * 2**20
# File times are coarse, so a file that was just written could change again with the same times. Its
# checksum is not cached until it is this old.
SETTLED_SECONDS = 2
_FILES_AT_ONCE = 4
_SAMPLED_LENGTH, _SAMPLED_BYTES = 40, 2**20


def fingerprint(files: list[Path]) -> str:
    """Returns a SHA-256 over the files' names and all of their bytes."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as threads:
        checksums = list(threads.map(_checksum, files))
    lines = (f"{checksum}  {path.name}\n" for checksum, path in zip(checksums, files, strict=True))
    return hashlib.sha256("".join(lines).encode()).hexdigest()


def matches(files: list[Path], recorded: str) -> bool:
    """Returns whether the files have this fingerprint, which may be of format version 1."""
    compute = _sampled_fingerprint if len(recorded) == _SAMPLED_LENGTH else fingerprint
    return compute(files) == recorded


def _sampled_fingerprint(files: list[Path]) -> str:
    """Returns the fingerprint of format version 1, which covers each file's size and two ends."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode() + file.read(_SAMPLED_BYTES))
            file.seek(max(size - _SAMPLED_BYTES, 0))
            digest.update(file.read())
    return digest.hexdigest()[:_SAMPLED_LENGTH]


def _checksum(path: Path) -> str:
    """Returns the file's SHA-256. That of a large file is cached on disk for all processes."""
    stat = path.stat()
    if stat.st_size < SMALLEST_CACHED_BYTES:
        return sha256_of(path)
    entry = Path(constants.HF_ASSETS_CACHE, "tunery", "sha256", f"{stat.st_dev}-{stat.st_ino}")
    # A program can set the modification time back, as `cp -p` does, but not the change time.
    stamp = f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        checksum, _, cached_stamp = entry.read_text().partition(" ")
        if cached_stamp == stamp:  # it is written last, so a torn entry does not match
            return checksum
    is_settled = time.time() - stat.st_ctime >= SETTLED_SECONDS
    checksum = sha256_of(path)
    if is_settled:
        try:
            entry.parent.mkdir(parents=True, exist_ok=True)
            entry.write_text(f"{checksum} {stamp}")
        except OSError as error:
            log.warning("%s will be hashed again, as its checksum was not cached: %s", path, error)
    return checksum
