"""Narrowing a list of jobs by name and by labels."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from fastapi import Query
from sqlalchemy import ColumnElement, Select, exists, select

from core.errors import TuneryError, did_you_mean
from core.store.database import Transaction
from core.store.tables import Job, JobLabel

_RARE = 500
METADATA_FILTER = {
    "name": "metadata",
    "in": "query",
    "style": "deepObject",
    "explode": True,
    "description": "Only jobs with all of these labels: `metadata[project]=triage`.",
    "schema": {"type": "object", "additionalProperties": {"type": "string"}},
    "example": {},
}
Search = Annotated[
    str | None,
    Query(
        max_length=200,
        description="Only jobs that have each of these words in their name or at the start of "
        "their id. The case of the letters A to Z is ignored.",
    ),
]


def narrowed(
    tx: Transaction, name: str | None, labels: dict[str, str], search: str | None = None
) -> Iterator[Any]:
    """Yields the SQL conditions for these filters.

    A rare name or label is looked up by index first. A common one is tested job by job, because the
    newest jobs soon fill a page.
    """
    for word in (search or "").split():
        yield Job.name.icontains(word, autoescape=True) | Job.id.startswith(word, autoescape=True)
    searches: list[tuple[Select[int], ColumnElement[bool]]] = []
    if name is not None:
        searches.append((select(Job.number).where(Job.name == name), Job.name == name))
    for key, value in labels.items():
        is_label = (JobLabel.key == key) & (JobLabel.value == value)
        has_label = exists().where(is_label, JobLabel.job_id == Job.id)
        searches.append((select(Job.number).join(JobLabel).where(is_label), has_label))
    for numbers, condition in searches:
        few = tx.scalars(numbers.limit(_RARE + 1)).all()
        yield Job.number.in_(few) if len(few) <= _RARE else condition


def labels_in(parameters: list[tuple[str, str]], other_filters: list[str]) -> dict[str, str]:
    """Returns the `metadata[key]` filters among the query parameters.

    An unknown parameter is refused, because ignoring a misspelt filter would list every job.
    """
    labels = {}
    for parameter, value in parameters:
        if label := re.fullmatch(r"metadata\[(.+)\]", parameter, re.DOTALL):
            labels[label[1]] = value
        elif parameter not in other_filters:
            raise TuneryError(
                f"Unknown filter.{did_you_mean(parameter, other_filters)} A label goes as "
                "metadata[key]=value.",
                code="unknown_field",
                param=parameter[:200],
            )
    return labels
