"""Prints some rows of a file as JSON, as a plan reads them and before any mapping.

The API runs this as a process of its own, since it reads no data file itself.
"""

import json
import sys
from itertools import islice
from pathlib import Path
from typing import Any

from core.data.example import BadRow, Row
from core.data.readers import read_file
from core.protocol.tasks import Failed
from core.spec.data import DataSpec

CELL_CHARACTERS = 500
MOST_COLUMNS = 200


def peek(path: Path, data: DataSpec, lines: set[int], limit: int) -> dict[str, Any]:
    """Returns the rows that start on these lines or, with no lines, the first ones."""
    rows = read_file(path, data, lambda _: None)
    if lines:
        rows, limit = (row for row in rows if row.line in lines), len(lines)
    shown = [_shown(row) for row in islice(rows, limit)]
    columns = dict.fromkeys(column for row in shown for column in row["cells"])
    return {"columns": list(columns), "rows": shown}


def _shown(row: Row | BadRow) -> dict[str, Any]:
    if isinstance(row, BadRow):
        return {"line": row.line, "cells": {}, "problem": _text(row.reason)}
    cells = islice(row.fields.items(), MOST_COLUMNS)
    return {"line": row.line, "cells": {_text(k): _text(v) for k, v in cells}, "problem": None}


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    text = text[:CELL_CHARACTERS] + "…" * (len(text) > CELL_CHARACTERS)
    return text.encode(errors="backslashreplace").decode()


def main() -> None:
    asked = json.load(sys.stdin)
    try:
        data = DataSpec(**asked["data"])
        answer = peek(Path(asked["path"]), data, set(asked["lines"]), asked["limit"])
    except Exception as error:
        answer = {"error": Failed.of(error).model_dump()}
    json.dump(answer, sys.stdout)


if __name__ == "__main__":
    main()
