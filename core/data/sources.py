"""Opening one source of data, wherever it is."""

import hashlib
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from core.data import readers
from core.data.example import BadRow, Row
from core.data.readers.folder import with_files_beside
from core.data.readers.predictions import read_predictions
from core.errors import TuneryError
from core.folders import inside_roots, sha256_of
from core.models import hub_access
from core.protocol.tasks import PlanTask
from core.spec.data import DataSpec, HubData, OneSource, PathData, PredictionsData, SampleData

SAMPLES = Path(__file__).parent / "samples"


class OpenSource:
    """The rows of one source. `sha256` is known once they have been read.

    `param` is the source's place in the spec.
    """

    def __init__(
        self,
        source: OneSource,
        param: str,
        data: DataSpec,
        task: PlanTask,
        note: Callable[[str], None],
    ) -> None:
        self._digest = hashlib.sha256()
        self._file: Path | None = None
        self.rows: Iterator[Row | BadRow]
        if isinstance(source, HubData):
            location = _hub_location(source, task)
            self.rows = self._hashed(
                hub_access.guarded_rows(location, readers.read_hub(source, location, note, data))
            )
        elif isinstance(source, PredictionsData):
            folder = task.files[source.predictions]
            self.rows = self._hashed(read_predictions(folder, source, param, note))
        else:
            self._file = _file(source, task)
            self.rows = readers.read_file(self._file, data, note)
            if isinstance(source, PathData):
                self.rows = with_files_beside(self.rows, self._file, partial(_allowed, task))

    @property
    def sha256(self) -> str:
        return sha256_of(self._file) if self._file else self._digest.hexdigest()

    def _hashed(self, rows: Iterator[Row | BadRow]) -> Iterator[Row | BadRow]:
        for row in rows:
            self._digest.update(json.dumps(vars(row), default=str).encode())
            yield row


def _file(source: str | PathData | SampleData, task: PlanTask) -> Path:
    if isinstance(source, SampleData):
        return SAMPLES / f"{source.sample}.jsonl"
    if isinstance(source, str):
        return task.files[source]
    path = _allowed(task, source.path)
    if not path.is_file():
        raise TuneryError(
            f"'{source.path}' is not a file. Give the path of a table, which may name images "
            'beside it. For a folder of data files, give {"hub": folder}.',
            code="invalid_data",
        )
    return path


def _allowed(task: PlanTask, name: str | Path) -> Path:
    """Returns the real path of a file on the server. Raises unless the user may read it."""
    path = inside_roots(str(name), task.access.data_roots, "TUNERY_DATA_ROOTS")
    hub_access.check_path(path)
    return path


def _hub_location(source: HubData, task: PlanTask) -> str:
    if source.hub.startswith(("/", ".", "~")):
        return str(inside_roots(source.hub, task.access.data_roots, "TUNERY_DATA_ROOTS"))
    return source.hub
