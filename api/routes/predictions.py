"""The results of a `predict` job: their totals, their rows a page at a time, and CSV."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from api.http.dependencies import Caller, JobId, TheService
from api.http.paging import After, Limit
from api.routes.artifacts import whole_artifact
from api.schemas.jobs import Page
from core.errors import TuneryError
from core.protocol import predictions
from core.service import Service
from core.spec.predictions import Prediction, PredictionSummary
from core.store.tables import User

router = APIRouter(prefix="/jobs/{job_id}", tags=["Predictions"])
_CURSOR = re.compile(r"(?P<number>[0-9]{1,18})-(?P<offset>[0-9]{1,12})")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")
_NEGATIVE_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")
_ROWS_PER_CHUNK = 100


@router.get("/predictions")
def list_predictions(
    job_id: JobId,
    service: TheService,
    user: Caller,
    wrong: Annotated[bool, Query(description="Only the wrong and the unanswered rows.")] = False,
    after: After = None,
    limit: Limit = 20,
) -> Page[Prediction]:
    """List the rows of a `predict` job that has succeeded, in file order, with long texts
    shortened. The artifact `predictions` has them in full."""
    folder = _folder(service, user, job_id)
    names = predictions.read_summary(folder).added_columns
    number, offset = _place(after)
    rows: list[Prediction] = []
    with (folder / (predictions.WRONG_ROWS if wrong else predictions.ROWS)).open("rb") as file:
        file.seek(max(offset - 1, 0))
        if offset and file.read(1) != b"\n":
            raise _unknown_after()
        while len(rows) < limit and (line := file.readline()):
            stored, number = json.loads(line), number + 1
            row = Prediction(**stored) if wrong else predictions.for_people(stored, names, number)
            rows.append(row.model_copy(update={"id": f"{row.number}-{file.tell()}"}))
        return Page(data=rows, has_more=bool(file.read(1)))


@router.get("/predictions/summary")
def get_prediction_summary(job_id: JobId, service: TheService, user: Caller) -> PredictionSummary:
    """Get the counts of answered, right and wrong rows, the graders' mean scores and, for labels,
    the commonest confusions."""
    return predictions.read_summary(_folder(service, user, job_id))


@router.get(
    f"/artifacts/{predictions.ARTIFACT}/predictions.csv",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/csv": {}}}},
)
def download_predictions_as_csv(
    job_id: JobId, service: TheService, user: Caller
) -> StreamingResponse:
    """Download `predictions.jsonl` as CSV, with a column for each grader. A text that a spreadsheet
    would run as a formula gets an apostrophe before it."""
    folder = _folder(service, user, job_id)
    headers = {
        "Content-Disposition": f'attachment; filename="{job_id}-predictions.csv"',
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(csv_chunks(folder), headers=headers, media_type="text/csv")


def csv_chunks(folder: Path) -> Iterator[bytes]:
    summary = predictions.read_summary(folder)
    added = summary.added_columns
    columns = [*summary.columns, *(name for usual, name in added if usual != "scores")]
    header = list(columns)
    for grader in summary.scores:
        name = f"{added.scores}.{grader}"
        while name in header:
            name = f"model_{name}"
        header.append(name)
    rows = (
        [*map(row.get, columns), *map(row[added.scores].get, summary.scores)]
        for row in predictions.read_rows(folder)
    )
    yield "\ufeff".encode()  # Without the byte order mark, Excel does not read UTF-8.
    table = chain([header], rows)
    while some := list(islice(table, _ROWS_PER_CHUNK)):
        text = io.StringIO()
        # All text is quoted, since a spreadsheet may also split cells at semicolons or tabs.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_cell, row) for row in some)
        yield text.getvalue().encode(errors="backslashreplace")


def _cell(value: Any) -> str | float:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = predictions.as_cell(value)
    return f"'{text}" if _FORMULA.match(text) and not _NEGATIVE_NUMBER.fullmatch(text) else text


def _folder(service: Service, user: User, job_id: str) -> Path:
    return Path(whole_artifact(service, user, job_id, predictions.ARTIFACT).path)


def _place(after: str | None) -> tuple[int, int]:
    """Returns the number of the row before a page, and the byte at which the page starts."""
    if after is None:
        return 0, 0
    if cursor := _CURSOR.fullmatch(after):
        return int(cursor["number"]), int(cursor["offset"])
    raise _unknown_after()


def _unknown_after() -> TuneryError:
    message = "`after` names no row of this list. Start from the first page."
    return TuneryError(message, code="invalid_value", param="after")
