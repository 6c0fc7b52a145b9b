"""API keys."""

from typing import Annotated

from fastapi import APIRouter, Path, Query, Response
from sqlalchemy import select

from api.http.dependencies import Caller, TheService
from api.http.paging import After, Limit, by_id
from api.schemas.jobs import Page
from api.schemas.team import CreatedKey, KeyView, NewKey
from core.store import people
from core.store.tables import ApiKey

router = APIRouter(prefix="/keys", tags=["Team"])


@router.post("")
def create_key(new: NewKey, response: Response, service: TheService, caller: Caller) -> CreatedKey:
    """Create a key. Its secret is in this response, and is never shown again."""
    with service.database.write() as tx:
        key, secret = people.add_key(tx, people.find_user(tx, caller, new.user, "user"), new.name)
    response.headers["Cache-Control"] = "no-store"
    return CreatedKey(**dict(_view(key)), secret=secret)


@router.get("")
def list_keys(
    service: TheService,
    caller: Caller,
    after: After = None,
    limit: Limit = 100,
    user: Annotated[str | None, Query(description="Only this user's, by name or id.")] = None,
) -> Page[KeyView]:
    """List keys, newest first. An admin sees everyone's; others see their own."""
    query = select(ApiKey).order_by(ApiKey.created_at.desc(), ApiKey.id)
    with service.database.read() as tx:
        if user is not None or not caller.is_admin:
            owner = people.find_user(tx, caller, "me" if user is None else user, "user")
            query = query.where(ApiKey.user_id == owner.id)
        return by_id([_view(key) for key in tx.scalars(query)], after, limit)


@router.delete("/{key_id}")
def revoke_key(
    key_id: Annotated[str, Path(description="The key's id.")], service: TheService, caller: Caller
) -> KeyView:
    """Revoke a key, for good. It stays in the list."""
    with service.database.write() as tx:
        return _view(people.revoke_key(tx, caller, key_id))


def _view(key: ApiKey) -> KeyView:
    return KeyView(
        id=key.id,
        name=key.name,
        user=key.user.name,
        ending=key.ending,
        created_at=int(key.created_at),
        revoked_at=key.revoked_at and int(key.revoked_at),
    )
