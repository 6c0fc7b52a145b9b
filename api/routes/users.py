"""Users, with their limits and usage."""

from typing import Annotated, get_args

from fastapi import APIRouter, Path
from sqlalchemy import select

from api.http.dependencies import Admin, Caller, Notify, TheService
from api.http.paging import After, Limit, by_id
from api.schemas.jobs import Deleted, Page
from api.schemas.team import Limits, NewUser, Usage, UserChange, UserView
from core.store import people, usage
from core.store.database import Transaction
from core.store.tables import User

router = APIRouter(prefix="/users", tags=["Team"])
Named = Annotated[str, Path(description="The user's name or id, or `me`.")]


@router.post("")
def add_user(new: NewUser, service: TheService, _: Admin) -> UserView:
    """Add a user. Admins only. Then make the user a key with `POST /v1/keys`."""
    with service.database.write() as tx:
        return _view(tx, people.add_user(tx, new.name, is_admin=new.is_admin, **dict(new.limits)))


@router.get("")
def list_users(
    service: TheService, caller: Caller, after: After = None, limit: Limit = 100
) -> Page[UserView]:
    """List users by name. An admin sees everyone; others see themselves."""
    query = select(User) if caller.is_admin else select(User).where(User.id == caller.id)
    with service.database.read() as tx:
        users = by_id(list(tx.scalars(query.order_by(User.name))), after, limit)
        return Page(data=[_view(tx, user) for user in users.data], has_more=users.has_more)


@router.get("/{user}")
def get_user(user: Named, service: TheService, caller: Caller) -> UserView:
    """Get one user's limits and usage."""
    with service.database.read() as tx:
        return _view(tx, people.find_user(tx, caller, user))


@router.patch("/{user}")
def change_user(
    user: Named, change: UserChange, service: TheService, admin: Admin, notify: Notify
) -> UserView:
    """Change a user. Admins only. A lower limit stops no running job, and deletes nothing."""
    changes = change.model_dump(exclude_unset=True)
    changes |= changes.pop("limits", {})
    with service.database.write() as tx:
        found = people.find_user(tx, admin, user)
        people.change_user(tx, found, changes)
        view = _view(tx, found)
    notify()
    return view


@router.delete("/{user}")
def delete_user(user: Named, service: TheService, admin: Admin) -> Deleted:
    """Delete a user. Admins only. This is refused while the user owns a job or a file."""
    with service.database.write() as tx:
        found = people.find_user(tx, admin, user)
        people.delete_user(tx, found)
    return Deleted(id=found.id, object="user")


def _view(tx: Transaction, user: User) -> UserView:
    attempts = usage.open_attempts(tx, user)
    so_far = sum((tx.now - attempt.started_at) * len(attempt.devices) for attempt in attempts)
    return UserView(
        id=user.id,
        name=user.name,
        is_admin=user.is_admin,
        is_active=user.is_active,
        limits=Limits(**{name: usage.limit_of(tx, user, name) for name in get_args(usage.Limit)}),
        usage=Usage(
            device_hours=(user.device_seconds + so_far) / 3600,
            recent_device_hours=usage.recent_seconds(tx, user, attempts) / 3600,
            queued_jobs=usage.queued_jobs(tx, user),
            running_devices=sum(len(attempt.devices) for attempt in attempts),
            stored_bytes=usage.stored_bytes(tx, user),
        ),
        created_at=int(user.created_at),
    )
