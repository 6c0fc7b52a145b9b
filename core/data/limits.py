"""Limits on the size, length and nesting of data. docs/reference/files.md has the same figures."""

from typing import Any

MIB = 1024**2

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64
MAX_UNPACKED_BYTES = 32 * 1024 * MIB
MAX_WORKBOOK_BYTES = 512 * MIB  # lower, because a workbook's strings are held in memory

# Text compresses 3 to 20 times, and a zip bomb about 1,000 times. Small files are exempt.
MAX_PACKING_RATIO = 200
RATIO_APPLIES_FROM_BYTES = 64 * MIB

MAX_IMAGE_BYTES = 32 * MIB
MAX_IMAGE_PIXELS = 64_000_000
MAX_ROW_IMAGES = 100
MAX_ROW_IMAGE_BYTES = 256 * MIB

IMAGE_TOO_LARGE = f"is larger than the limit of {MAX_IMAGE_BYTES // MIB} MiB. Scale it down."
IMAGES_TOO_LARGE = (
    f"Its images are together larger than the limit of {MAX_ROW_IMAGE_BYTES // MIB} MiB. "
    "Scale them down."
)
TOO_LONG = f"The row is longer than the limit of {MAX_ROW_CHARACTERS:,} characters. Split it."
TOO_DEEP = f"The row is nested deeper than the limit of {MAX_NESTING} levels. Flatten it."


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return False
        level = [v for item in nested for v in (item.values() if isinstance(item, dict) else item)]
    return True


def unpacking_fault(packed: int, unpacked: int, limit: int) -> str | None:
    """Returns the limit that unpacking `packed` bytes to `unpacked` bytes breaks, or None."""
    if unpacked > limit:
        return f"The file unpacks to more than the limit of {limit // MIB:,} MiB."
    if unpacked > max(RATIO_APPLIES_FROM_BYTES, packed * MAX_PACKING_RATIO):
        return f"The file unpacks to more than the limit of {MAX_PACKING_RATIO} times its size."
    return None
