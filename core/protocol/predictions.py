"""The files of a `predictions` artifact, which a worker writes and the API and later plans read."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from core.spec.predictions import AddedColumns, Prediction, PredictionSummary

ARTIFACT = "predictions"
ROWS = "predictions.jsonl"
WRONG_ROWS = "wrong.jsonl"  # the wrong and the unanswered rows, each as a `Prediction`
SUMMARY = "summary.json"
SHOWN_CHARACTERS = 2000
SHOWN_COLUMNS = 50
_IMAGE_DATA_URL = re.compile(r"data:image/[\w.+-]+;base64,[\w+/=-]+")
Json = dict[str, Any]


def as_line(record: Json) -> bytes:
    """Returns a line of JSONL. Half of a surrogate pair is written as JSON's escape for it."""
    return json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def read_summary(folder: Path) -> PredictionSummary:
    return PredictionSummary(**json.loads((folder / SUMMARY).read_bytes()))


def read_rows(folder: Path) -> Iterator[Json]:
    with (folder / ROWS).open("rb") as file:
        yield from map(json.loads, file)


def split_row(row: Json, names: AddedColumns) -> tuple[Json, Json]:
    """Returns a row's own columns, and the added ones under their usual names."""
    own = dict(row)
    return own, {usual: own.pop(name, None) for usual, name in names}


def for_people(row: Json, names: AddedColumns, number: int, **texts: str | None) -> Prediction:
    """Returns a row as the dashboard lists it. `texts` are its prompt and its reference."""
    own, added = split_row(row, names)
    texts |= {"answer": with_calls(added["answer"], added["tool_calls"]), "error": added["error"]}
    shown: Json = {name: text and _shortened(text) for name, text in texts.items()}
    columns = list(own.items())[:SHOWN_COLUMNS]
    return Prediction(
        id=str(number),
        number=number,
        columns={_shortened(name): _shortened(as_cell(value)) for name, value in columns},
        finish_reason=added["finish_reason"],
        scores=added["scores"],
        correct=added["correct"],
        **shown,
    )


def with_calls(text: str | None, calls: list[Any] | None) -> str | None:
    """Returns a completion's text, followed by a line of JSON for each of its tool calls."""
    return "\n".join(filter(None, [text, *map(as_text, calls)])) if calls else text


def as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_cell(value: Any) -> str:
    """Returns a value as text for a table, with `<image>` in place of an image's data URL."""
    return _IMAGE_DATA_URL.sub("<image>", as_text(value))


def _shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    text = text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[…]\n{text[-half:]}"
    return text.encode(errors="backslashreplace").decode()
