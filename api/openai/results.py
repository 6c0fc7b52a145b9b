"""A job's result file: its metrics as CSV, written from SQL whenever it is asked for."""

import base64
import csv
import hashlib
import io

from sqlalchemy import select

from api.http.paging import newest_first
from api.openai.metrics import renamed
from api.schemas.jobs import FileView, Page
from core.errors import TuneryError
from core.store.accounts import visible_to
from core.store.database import Transaction
from core.store.tables import Job, Metric, User

PURPOSE = "fine-tune-results"
FILENAME = "step_metrics.csv"
_PREFIX = "file-results-"
_MOST_LISTED = 100  # each must be generated to learn its size
_HAS_RESULTS = (Job.status == "succeeded") & (Job.progress["step"].as_integer() > 0)


def ids_of(job: Job) -> list[str]:
    has_results = job.status == "succeeded" and job.progress["step"] > 0
    return [_PREFIX + job.id.removeprefix("job-")] if has_results else []


def is_id(file_id: str) -> bool:
    return file_id.startswith(_PREFIX)


def job_of(tx: Transaction, user: User, file_id: str) -> Job | None:
    """Returns the job of a result file, or None if the user can see no result file with this id."""
    if not is_id(file_id):
        return None
    is_named = Job.id == _job_id(file_id)
    return tx.scalar(select(Job).where(is_named, _HAS_RESULTS, visible_to(user, Job)))


def refuse_change(tx: Transaction, user: User, file_id: str) -> None:
    if job := job_of(tx, user, file_id):
        message = f"This file is part of {job.id}. Delete or share that job, and the file follows."
        raise TuneryError(message, code="invalid_request")


def content(tx: Transaction, job: Job, *, is_plain: bool = False) -> bytes:
    """Returns the CSV, in base64 unless `is_plain`. OpenAI sent base64, and scripts decode it."""
    steps = select(Metric.step, Metric.values).where(Metric.job_id == job.id).order_by(Metric.step)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for index, (step, values) in enumerate(tx.execute(steps)):
        row = {"step": step} | renamed(values)
        if index == 0:
            writer.writerow(row.keys())
        writer.writerow(row.values())
    plain = text.getvalue().encode()
    return plain if is_plain else base64.b64encode(plain)


def view(tx: Transaction, job: Job) -> FileView:
    sent = content(tx, job)
    return FileView(
        id=ids_of(job)[0],
        filename=FILENAME,
        purpose=PURPOSE,
        bytes=len(sent),
        sha256=hashlib.sha256(sent).hexdigest(),
        owner=job.owner.name,
        shared=job.shared,
        created_at=int(job.finished_at or 0),
    )


def page(
    tx: Transaction, user: User, after: str | None, limit: int, *, is_reversed: bool
) -> Page[FileView]:
    jobs, has_more = newest_first(
        tx,
        user,
        Job,
        [select(Job).where(_HAS_RESULTS)],
        after and _job_id(after),
        min(limit, _MOST_LISTED),
        is_reversed=is_reversed,
    )
    return Page(data=[view(tx, job) for job in jobs], has_more=has_more)


def _job_id(file_id: str) -> str:
    return f"job-{file_id.removeprefix(_PREFIX)}"
