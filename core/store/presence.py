"""Detects at once that a worker on this host has died, without waiting for its leases to end.

A worker holds a lock on a file for as long as it lives. A lock is trusted only on the host that
took it, because a network file system may not share locks between hosts.
"""

import fcntl
import socket
from contextlib import suppress
from pathlib import Path
from typing import TextIO

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def announce(path: Path) -> TextIO:
    """Locks the file to show that this process is alive. The caller must keep the result open."""
    path.parent.mkdir(exist_ok=True)
    file = path.open("w")
    with suppress(OSError):  # without file locks it stays empty, and only leases are used
        fcntl.flock(file, fcntl.LOCK_EX)
        print(*_names_of_this_box(), file=file, flush=True)
    return file


def has_died(path: Path) -> bool:
    """Returns whether the process that announced itself in the file ran on this host and died."""
    try:
        with path.open() as file:
            if _names_of_this_box().isdisjoint(file.read().split()):
                return False
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def is_held(path: Path) -> bool:
    """Returns whether a live process holds a lock on the file."""
    try:
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _names_of_this_box() -> set[str]:
    """Returns the host name, which survives a reboot, and the boot id, which survives a
    container."""
    return {socket.gethostname(), *(_BOOT_ID.read_text().split() if _BOOT_ID.exists() else ())}
