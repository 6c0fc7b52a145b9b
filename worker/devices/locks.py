"""Keeping two workers on one TUNERY_HOME from offering the same memory."""

import fcntl
import logging
import socket
from pathlib import Path
from typing import TextIO

from core.errors import TuneryError
from core.spec.hardware import Device

logger = logging.getLogger("tunery")


def lock_devices(home: Path, devices: list[Device], *, may_share_cpu: bool) -> list[TextIO]:
    """Returns open files, which mark the devices as taken until this process ends."""
    (home / "devices").mkdir(exist_ok=True)
    cpu = f"cpu-{socket.gethostname()}"
    by_name = {cpu if device.kind == "cpu" else device.id: device for device in devices}
    held: list[TextIO] = []
    for name, device in by_name.items():
        held.append(file := (home / "devices" / name.replace("/", "-")).open("a+"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            problem = (
                f"Another worker on {home} already offers the memory of {device.name}, so jobs "
                "could be given it twice. Use that one, stop it, or choose other --devices. To "
                "run several jobs on a CPU, give one worker --slots."
            )
            if device.kind != "cpu" or not may_share_cpu:
                raise TuneryError(problem, code="device_unavailable") from None
            logger.warning(problem)
        except OSError as error:
            logger.warning("Cannot tell whether another worker has %s: %s", device.name, error)
            continue
        fcntl.flock(file, fcntl.LOCK_SH)  # shared, so that every later worker is warned too
    return held
