"""The client's methods for the results of a `predict` job."""

import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from tunery import downloads
from tunery.client_base import BaseClient
from tunery.errors import NotFoundError, TuneryError
from tunery.transport import route
from tunery.types import Artifact, Job, Prediction, PredictionSummary
from tunery.uploads import OnProgress

PREDICTIONS, _ROWS = "predictions", "predictions.jsonl"


class PredictionMethods(BaseClient):
    def predictions(self, job: Job | str, *, wrong: bool = False) -> Iterator[Prediction]:
        """Lists a job's rows, or only the wrong and unanswered ones, with long texts shortened.
        `download_predictions` gives them whole."""
        items = self.pages(_of(job, PREDICTIONS), wrong=wrong)
        return (Prediction(**item) for item in items)

    def prediction_summary(self, job: Job | str) -> PredictionSummary:
        """Returns the counts of right and wrong rows, the mean scores and the confusions."""
        return PredictionSummary(**self.request("GET", _of(job, PREDICTIONS, "summary")))

    def download_predictions(
        self,
        job: Job | str,
        to: str | os.PathLike[str],
        *,
        overwrite: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Path:
        """Saves a job's rows as one file: CSV if its name ends in .csv, and otherwise JSONL."""
        path = Path(to)
        if path.suffix.lower() == ".csv":
            check_can_save(path, overwrite=overwrite)
            self._transport.retrying(lambda: self._save_csv(job, path))
            return path
        made = (Artifact(**item) for item in self.pages(_of(job, "artifacts"), "name"))
        found = [file for artifact in made for file in artifact.files if file.name == _ROWS]
        if not found:
            message = "Only a predict job that has succeeded has predictions."
            raise NotFoundError(message, code="not_found")
        source = _of(job, "artifacts", PREDICTIONS, _ROWS)
        wanted = downloads.Wanted(path.name, found[0].bytes, found[0].sha256, source)
        downloads.download(self._transport, [wanted], path.parent, overwrite, on_progress)
        return path

    def _save_csv(self, job: Job | str, path: Path) -> None:
        """Downloads the CSV under a temporary name, and renames it once it is complete."""
        source = _of(job, "artifacts", PREDICTIONS, "predictions.csv")
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f"{downloads.PARTIAL}-{uuid.uuid4().hex}")
        try:
            with self._transport.open("GET", source) as answer, partial.open("wb") as file:
                file.writelines(answer.iter_bytes())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def check_can_save(path: Path, *, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise TuneryError(f"{path} is not a plain file. Choose another.", code="file_exists")
    if os.path.lexists(path) and not overwrite:
        message = f"{path} exists. Choose another place, or allow overwriting."
        raise TuneryError(message, code="file_exists")


def _of(job: Job | str, *parts: str) -> str:
    return route("jobs", job.id if isinstance(job, Job) else job, *parts)
