"""Records where the API listens, so that commands on the box need no configuration."""

import fcntl
import json
import logging
import secrets
import socket
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

from core.errors import explain

logger = logging.getLogger("tunery")
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def record_address(home: Path, listener: socket.socket) -> AbstractContextManager[object]:
    """Writes the API's address to a locked file, and returns it. Keep it open while serving.

    The file stays behind unlocked. That tells a command that the service has stopped, and that
    another program may now have its port.
    """
    folder = home / "addresses"
    host, port = listener.getsockname()[:2]
    url = url_of(_ANY_ADDRESS.get(host, host), port)
    record = json.dumps({"url": url, "host": socket.gethostname()}).encode() + b"\n"
    try:
        return _write_new(folder, record)
    except OSError as error:
        if explain(error).code != "disk_full":
            raise
    return _write_over_stale(folder, record)


def _write_new(folder: Path, record: bytes) -> BinaryIO:
    folder.mkdir(exist_ok=True)
    staged = folder / f"{secrets.token_hex(8)}.partial"
    try:
        staged.write_bytes(record)
        file = staged.open("r+b")
        fcntl.flock(file, fcntl.LOCK_EX)
        own = staged.rename(staged.with_suffix(".json"))
    finally:
        staged.unlink(missing_ok=True)
    for other in set(folder.glob("*.json")) - {own}:
        with suppress(OSError), other.open() as stale:
            fcntl.flock(stale, fcntl.LOCK_SH | fcntl.LOCK_NB)
            other.unlink()
    return file


def _write_over_stale(folder: Path, record: bytes) -> AbstractContextManager[object]:
    """Overwrites a stopped API's record, which needs no more space on a full disk."""
    for path in folder.glob("*.json"):
        with suppress(OSError):
            file = path.open("r+b", buffering=0)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.truncate(file.write(record))
            return file
    logger.warning("The disk is full, so commands need TUNERY_URL and TUNERY_API_KEY.")
    return nullcontext()
