"""Shows the rows of an uploaded file."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from api.http.dependencies import Caller, TheService
from api.routes.files import FileId
from core.errors import TuneryError
from core.protocol.tasks import Failed
from core.spec.base import Record
from core.store.accounts import find
from core.store.tables import File

router = APIRouter(prefix="/files", tags=["Files"])
PATIENCE_SECONDS = 60
_readers = asyncio.Semaphore(2)


class RowsWanted(BaseModel):
    limit: int = Field(5, ge=1, le=100, description="How many of the first rows to show.")
    line: list[int] = Field(
        [], max_length=100, description="Show the rows that start on these lines instead."
    )
    format: Literal["json", "csv", "text", "lines"] | None = Field(
        None, description="As in `data.format`."
    )
    encoding: str | None = Field(None, max_length=40, description="As in `data.encoding`.")
    delimiter: str | None = Field(
        None, min_length=1, max_length=1, description="As in `data.delimiter`."
    )
    sheet: str | None = Field(None, max_length=200, description="As in `data.sheet`.")


class FileRow(Record):
    """One row, before any mapping."""

    line: int
    """Where it starts: a line, a sheet's row or a row's number."""
    cells: dict[str, str]
    """Its first 200 columns as text, each cut at 500 characters."""
    problem: str | None
    """Why it cannot be read."""


class FileRows(Record):
    """Some rows of a file."""

    columns: list[str]
    """The columns that these rows have."""
    rows: list[FileRow]
    """The rows."""


@router.get("/{file_id}/rows")
async def show_rows(
    file_id: FileId, wanted: Annotated[RowsWanted, Query()], service: TheService, user: Caller
) -> FileRows:
    """Show a file's columns and first rows, for choosing `data.columns`. Or show the rows on given
    lines, such as those that a plan leaves out."""

    def locate() -> Path:
        with service.database.read() as tx:
            return service.storage.file(find(tx, user, File, file_id).id)

    path = await run_in_threadpool(locate)
    async with _readers:
        answer = await run_in_threadpool(_read, path, wanted)
    if error := answer.get("error"):
        raise Failed(**error | {"param": None}).as_error()
    return FileRows(**answer)


def _read(path: Path, wanted: RowsWanted) -> Any:
    """Reads the rows in another process, so that a large or damaged file cannot block the API."""
    data = wanted.model_dump(exclude={"limit", "line"})
    asked = {"path": str(path), "data": data, "lines": wanted.line, "limit": wanted.limit}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "core.data.peek"],
            input=json.dumps(asked).encode(),
            stdout=subprocess.PIPE,
            timeout=PATIENCE_SECONDS,
            check=True,
        )
    except subprocess.TimeoutExpired:
        message = f"These rows were not reached in {PATIENCE_SECONDS} s. Download the file instead."
        raise TuneryError(message, code="timed_out") from None
    return json.loads(done.stdout)
