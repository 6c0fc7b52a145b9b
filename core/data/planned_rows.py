"""The file that carries a `predict` job's rows from its plan to its worker, in file order."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from core.data.example import ImageSpan

PLANNED_ROWS = "rows.jsonl"


@dataclass(frozen=True)
class PlannedRow:
    """One row of the data: its prompt as tokens, or else the reason why it has none."""

    columns: dict[str, Any]
    error: str | None = None
    prompt_ids: list[int] = field(default_factory=list)
    about: dict[str, Any] = field(default_factory=dict)  # what graders read, besides the columns
    is_graded: bool = False
    images: list[ImageSpan] = field(default_factory=list)
    image_paths: dict[str, str] = field(default_factory=dict)  # the key of each path in the row


def read_planned_rows(folder: Path, first: int = 0) -> Iterator[PlannedRow]:
    """Yields the planned rows, starting at index `first`."""
    with (folder / PLANNED_ROWS).open("rb") as file:
        for line in islice(file, first, None):
            yield PlannedRow(**json.loads(line))
