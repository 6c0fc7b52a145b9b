"""Saves a job's completions as they are written, so that a later attempt goes on from there."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from core.data.planned_rows import PLANNED_ROWS
from core.folders import flush, read_manifest, remove
from core.protocol.predictions import as_line
from core.protocol.tasks import JobTask


@dataclass(frozen=True)
class Outcome:
    """What the model wrote for one row, and its scores. It is empty for a row with an error."""

    completion: str = ""
    finished: bool = False
    opening: str = ""  # the marker of a thought that the prompt left open
    scores: dict[str, float] = field(default_factory=dict)


class Journal:
    """One line of JSON for each row, in parts that are named after their first row and attempt.

    An attempt appends only to its own part, so one that froze and woke can spoil nothing. The
    reader takes each row from the first part that has it, and stops at a line that is torn.
    """

    def __init__(self, task: JobTask) -> None:
        # A job is planned again if its files were lost, and its data or model may then differ.
        rows_sha256 = read_manifest(task.prepared).files[PLANNED_ROWS].sha256
        basis = f"{rows_sha256} {task.plan.start.model_dump_json()}"
        self._folder = task.completions / hashlib.sha256(basis.encode()).hexdigest()[:16]
        self._folder.mkdir(parents=True, exist_ok=True)
        for other in set(task.completions.iterdir()) - {self._folder}:
            remove(other)
        self.rows = sum(1 for _ in self.read())
        self._own = self._folder / f"{self.rows:012}-{task.attempt_folder.name}.jsonl"
        self._own.write_bytes(b"")
        for folder in (self._folder, task.completions, task.job_folder):
            flush(folder)

    @property
    def size(self) -> int:
        return sum(part.stat().st_size for part in self._folder.iterdir())

    def append(self, outcomes: list[Outcome]) -> None:
        """Saves the next rows. They are on the disk when it returns."""
        with self._own.open("ab") as file:
            file.writelines(as_line(vars(outcome)) for outcome in outcomes)
            file.flush()
            os.fsync(file.fileno())
        self.rows += len(outcomes)

    def read(self) -> Iterator[Outcome]:
        """Yields the saved rows from the first on, each once, as far as there is no gap."""
        wanted = 0
        for part in sorted(self._folder.iterdir()):
            first = int(part.name.partition("-")[0])
            for index, outcome in enumerate(_whole_lines(part), first):
                if index == wanted:
                    wanted += 1
                    yield outcome


def _whole_lines(part: Path) -> Iterator[Outcome]:
    with part.open("rb") as file:
        for line in file:
            try:
                yield Outcome(**json.loads(line))
            except ValueError:
                return
