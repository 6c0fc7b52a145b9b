"""Lists, paged by `after` and `limit`."""

from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from fastapi import Query
from sqlalchemy import Select, select

from api.schemas.jobs import Page
from core.errors import TuneryError
from core.store.accounts import visible_parts, visible_to
from core.store.database import Transaction
from core.store.tables import User

View = TypeVar("View")
After = Annotated[str | None, Query(description="The id of the last item of the page before.")]
Limit = Annotated[int, Query(ge=1, le=100, description="The most items to give.")]
LongLimit = Annotated[int, Query(ge=1, le=10_000, description="The most items to give.")]


def page(
    tx: Transaction, query: Select[Any], limit: int, view: Callable[[Any], View]
) -> Page[View]:
    rows = tx.scalars(query.limit(limit + 1)).all()
    return Page(data=[view(row) for row in rows[:limit]], has_more=len(rows) > limit)


def newest_first(
    tx: Transaction,
    user: User,
    table: Any,
    queries: list[Select[Any]],
    after: str | None,
    limit: int,
    *,
    is_reversed: bool = False,
) -> tuple[list[Any], bool]:
    """Returns a page of the rows that the user may see, and whether more follow.

    `queries` are alternatives. Each runs separately, because an OR would make the database scan the
    whole history.
    """
    if after is not None:
        last = position(tx, table.number, table.id == after, visible_to(user, table))
        follows = table.number > last if is_reversed else table.number < last
        queries = [query.where(follows) for query in queries]
    parts = [query.where(part) for query in queries for part in visible_parts(user, table)]
    order = table.number if is_reversed else table.number.desc()
    rows = {row for part in parts for row in tx.scalars(part.order_by(order).limit(limit + 1))}
    return sorted(rows, key=lambda row: -row.number, reverse=is_reversed)[:limit], len(rows) > limit


def by_id(items: list[Any], after: str | None, limit: int) -> Page[Any]:
    """Returns a page of a list that is short enough to build in memory."""
    ids = [] if after is None else [item.id for item in items]
    if after is not None and after not in ids:
        raise _unknown_after()
    rest = items[0 if after is None else ids.index(after) + 1 :]
    return Page(data=rest[:limit], has_more=len(rest) > limit)


def position(tx: Transaction, column: Any, *where: Any) -> int:
    """Returns the sort value of the row that `after` names, or raises if there is no such row."""
    found: int | None = tx.scalar(select(column).where(*where))
    if found is None:
        raise _unknown_after()
    return found


def _unknown_after() -> TuneryError:
    return TuneryError(
        "`after` names no item of this list. It may be gone: start from the first page.",
        code="invalid_value",
        param="after",
    )
