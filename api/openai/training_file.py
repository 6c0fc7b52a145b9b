"""Reads the start of a training file, to estimate its rows and guess its method before planning."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from api.openai.requests import MethodType

_READ_BYTES = 32 * 2**20
_FIRST_ROW_BYTES = 2**20


@dataclass(frozen=True)
class FileSummary:
    rows: int  # JSONL rows, extrapolated for a large file. 0 for other formats
    made_for: MethodType | None  # set if the first row suits only one method

    @classmethod
    def at(cls, path: Path) -> Self:
        with path.open("rb") as file:
            start = file.read(_READ_BYTES).removeprefix(b"\xef\xbb\xbf").lstrip()
            share = path.stat().st_size / max(file.tell(), 1)
        later = start.count(b"\n{")  # if 0, it is one object that may hold many rows
        rows = round((later + 1) * share) if later and start.startswith(b"{") else 0
        try:
            return cls(rows, _method_of(json.loads(start[:_FIRST_ROW_BYTES].partition(b"\n")[0])))
        # another format, or an error that the plan will report
        except (ValueError, RecursionError):
            return cls(rows, None)


def _method_of(row: Any) -> MethodType | None:
    match row:
        case {"preferred_output": _, "non_preferred_output": _}:
            return "dpo"
        case {"messages": [*earlier, {"role": "user"}]} if len(row) > 1:
            has_reply = any(isinstance(t, dict) and t.get("role") == "assistant" for t in earlier)
            return None if has_reply else "reinforcement"
    return None
