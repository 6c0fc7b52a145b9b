"""Finds which GPUs the numbers in CUDA_VISIBLE_DEVICES mean.

nvidia-smi numbers GPUs in bus order, but CUDA by default puts the fastest first. Only CUDA knows
its order, and a process that has started CUDA cannot fork, so a separate process asks it.
"""

import ctypes
import subprocess
import sys
import uuid

from core.errors import TuneryError

_SECONDS = 60


def visible_uuids() -> list[str]:
    """Returns the UUIDs, without a prefix, of the devices that CUDA shows in this environment."""
    command = [sys.executable, "-P", "-m", __name__]
    try:
        return subprocess.check_output(command, text=True, timeout=_SECONDS).split()
    except subprocess.SubprocessError as error:
        raise TuneryError(
            "CUDA does not say which GPUs the numbers in CUDA_VISIBLE_DEVICES mean. Give the "
            "UUIDs that `nvidia-smi -L` shows, or set CUDA_DEVICE_ORDER=PCI_BUS_ID.",
            code="invalid_setting",
        ) from error


def main() -> None:
    driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    if code := driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(f"CUDA does not start: error {code}.")
    for number in range(count.value):
        device, raw = ctypes.c_int(), ctypes.create_string_buffer(16)
        code = driver.cuDeviceGet(ctypes.byref(device), number)
        if code := code or driver.cuDeviceGetUuid_v2(raw, device):
            sys.exit(f"CUDA does not name device {number}: error {code}.")
        print(uuid.UUID(bytes=raw.raw))


if __name__ == "__main__":
    main()
