"""Lists, paged by `after` and `limit`."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import Query
from sqlalchemy import Select, select

from api.schemas import Page
from core.errors import TuneryError
from core.store.database import Transaction

View = TypeVar("View")
After = Annotated[str | None, Query(description="The id of the last item of the page before.")]
Limit = Annotated[int, Query(ge=1, le=100, description="The most items to give.")]
LongLimit = Annotated[int, Query(ge=1, le=10_000, description="The most items to give.")]


def page(
    tx: Transaction, query: Select[Any], limit: int, view: Callable[[Any], View]
) -> Page[View]:
    rows = tx.scalars(query.limit(limit + 1)).all()
    return Page(data=[view(row) for row in rows[:limit]], has_more=len(rows) > limit)


def newest_first(tx: Transaction, query: Select[Any], table: Any, after: str | None) -> Select[Any]:
    if after is not None:
        query = query.where(table.number < position(tx, table.number, table.id == after))
    return query.order_by(table.number.desc())


def position(tx: Transaction, column: Any, *where: Any) -> int:
    found: int | None = tx.scalar(select(column).where(*where))
    if found is None:
        raise TuneryError(
            "`after` names no item of this list. It may be deleted: start from the first page.",
            code="invalid_value",
            param="after",
        )
    return found
