"""Making and changing users and their keys."""

from sqlalchemy import delete, select

from core.errors import TuneryError
from core.store.accounts import FIRST_KEY, new_secret, set_secret
from core.store.database import Transaction
from core.store.tables import Alias, ApiKey, File, Job, Json, PlanRequest, User, new_id


def find_user(tx: Transaction, caller: User, named: str, param: str | None = None) -> User:
    """Returns a user by id, by name or as `me`. Only an admin can find other users."""
    named = caller.id if named == "me" else named
    user = tx.scalar(select(User).where((User.id == named) | (User.name == named)))
    if user is None or not (caller.is_admin or user.id == caller.id):
        fix = "GET /v1/users lists them." if caller.is_admin else "Only an admin sees others."
        code = "invalid_reference" if param else "not_found"
        raise TuneryError(f"There is no user '{named[:100]}'. {fix}", code=code, param=param)
    return user


def add_user(tx: Transaction, name: str, **fields: bool | int | None) -> User:
    if name == "me" or name.startswith("user-"):
        message = f"'{name}' would be taken for an id in /v1/users/…. Choose another name."
        raise TuneryError(message, code="invalid_value", param="name")
    if tx.scalar(select(User.id).where(User.name == name)):
        message = f"There is already a user named '{name}'. Choose another name."
        raise TuneryError(message, code="conflict", param="name")
    user = User(id=new_id("user"), name=name, created_at=tx.now, **{"is_admin": False} | fields)
    tx.add(user)
    tx.flush()
    return user


def change_user(tx: Transaction, user: User, changes: Json) -> None:
    if False in (changes.get("is_admin"), changes.get("is_active")):
        _spare_the_first_admin(tx, user)
    for field, value in changes.items():
        setattr(user, field, value)


def delete_user(tx: Transaction, user: User) -> None:
    _spare_the_first_admin(tx, user)
    for table, name in ((Alias, Alias.name), (Job, Job.id), (File, File.id)):
        if owned := tx.scalar(select(name).where(table.owner_id == user.id).limit(1)):
            raise TuneryError(
                f"{user.name} still owns {owned}. Delete their aliases, jobs and files first, or "
                "keep them and set is_active to false.",
                code="conflict",
            )
    tx.execute(delete(PlanRequest).where(PlanRequest.owner_id == user.id))
    tx.execute(delete(ApiKey).where(ApiKey.user_id == user.id))
    tx.delete(user)


def _spare_the_first_admin(tx: Transaction, user: User) -> None:
    if user.id == tx.get_one(ApiKey, FIRST_KEY).user_id:
        raise TuneryError(
            f"{user.name} must stay an active admin: that is how the box's owner gets back in. "
            "To shut out a key, revoke it.",
            code="conflict",
        )


def add_key(tx: Transaction, user: User, name: str) -> tuple[ApiKey, str]:
    """Creates a key, and returns it with its secret. Only a hash of the secret is stored."""
    key = ApiKey(id=new_id("key"), user=user, name=name, created_at=tx.now)
    set_secret(key, secret := new_secret())
    tx.add(key)
    return key, secret


def revoke_key(tx: Transaction, caller: User, key_id: str) -> ApiKey:
    key = tx.get(ApiKey, key_id)
    if key is None or not (caller.is_admin or key.user_id == caller.id):
        message = f"There is no key '{key_id[:100]}'. Give an `id` from GET /v1/keys."
        raise TuneryError(message, code="not_found")
    key.revoked_at = key.revoked_at or tx.now
    return key
