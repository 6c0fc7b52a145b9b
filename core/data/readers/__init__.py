"""From a file or a hub data set to rows."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from core.data.example import BadRow, Row
from core.errors import TuneryError
from core.spec.data import DataSpec, HubData


def read_file(path: Path, data: DataSpec, note: Callable[[str], None]) -> Iterator[Row | BadRow]:
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    yield Row(number, json.loads(line))
                except ValueError as error:
                    yield BadRow(number, f"This is not valid JSON: {error}.")


def read_hub(source: HubData, location: str, note: Callable[[str], None]) -> Iterator[Row | BadRow]:
    raise TuneryError("Hub data sets cannot be read. Upload a file.", code="unsupported")
