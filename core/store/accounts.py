"""Finds the user of an API key, and decides what each user may see and change."""

import hashlib
import secrets
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, bindparam, or_, select, true

from core.errors import TuneryError
from core.folders import flush
from core.store.database import Transaction
from core.store.tables import ApiKey, File, Job, PlanRequest, Sweep, User, Webhook, new_id

Owned = TypeVar("Owned", File, Job, PlanRequest, Sweep, Webhook)
FIRST_KEY = "key-admin"
WAY_BACK_IN = (
    "For a new one, delete admin.key in TUNERY_HOME (or change TUNERY_ADMIN_KEY, if it is set) and "
    "restart the API."
)
is_valid_key = ApiKey.revoked_at.is_(None) & User.is_active
# Built once, because every request runs it.
_USER_OF_KEY = select(User).join(ApiKey).where(ApiKey.sha256 == bindparam("digest"), is_valid_key)
_NOUNS = {File: "file", Job: "job", PlanRequest: "plan", Sweep: "sweep", Webhook: "webhook"}


def new_secret() -> str:
    return f"tk-{secrets.token_urlsafe(32)}"


def set_secret(key: ApiKey, secret: str) -> None:
    """Stores the secret's hash on the key. A fast hash is enough for 256 random bits."""
    key.sha256, key.revoked_at = _digest(secret), None
    key.ending = secret[-4:] if len(secret) >= 32 else None


def secret_from(path: Path) -> str:
    """Returns the secret in the file. The file is created on first use, readable by its owner."""
    if not path.exists():
        staged = path.with_suffix(f".{secrets.token_hex(4)}")
        staged.touch(mode=0o600)
        staged.write_text(f"{new_secret()}\n")
        flush(staged)
        if path.exists():  # another request created it first, and may have used that secret
            staged.unlink()
        else:
            staged.rename(path)
    if key := path.read_text().strip():
        return key
    raise TuneryError(f"{path} is empty. Delete it to get a new key.", code="invalid_setting")


def set_admin_key(tx: Transaction, key: str) -> None:
    """Makes `key` the admin key, replacing the previous one. A revoked key stays revoked."""
    row = tx.get(ApiKey, FIRST_KEY)
    if row is None:
        admin = User(id=new_id("user"), name="admin", is_admin=True, created_at=tx.now)
        tx.add(admin)
        tx.flush()
        row = ApiKey(id=FIRST_KEY, user_id=admin.id, name="admin", created_at=tx.now)
        tx.add(row)
    if row.sha256 != _digest(key):
        set_secret(row, key)


def is_revoked_admin_key(tx: Transaction, key: str) -> bool:
    row = tx.get(ApiKey, FIRST_KEY)
    return row is not None and row.sha256 == _digest(key) and row.revoked_at is not None


def why_invalid(tx: Transaction, key: str) -> str:
    """Returns the message for a caller whose key is refused."""
    if is_revoked_admin_key(tx, key):
        return f"The box's admin key was revoked. {WAY_BACK_IN}"
    return "The key is not valid. Check it, or ask an admin for a new one."


def user_of(tx: Transaction, key: str) -> User | None:
    return tx.scalar(_USER_OF_KEY, {"digest": _digest(key)})


def key_of(tx: Transaction, key: str) -> ApiKey:
    return tx.scalars(select(ApiKey).where(ApiKey.sha256 == _digest(key))).one()


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def visible_to(user: User, table: Any) -> ColumnElement[bool]:
    return or_(*visible_parts(user, table))


def visible_parts(user: User, table: Any) -> list[ColumnElement[bool]]:
    """Returns the SQL conditions under any of which the user may see a row.

    They are separate so that each can be queried through an index.
    """
    if user.is_admin:
        return [true()]
    return [
        table.owner_id == user.id,
        *([table.shared == true()] if hasattr(table, "shared") else []),
    ]


def require_admin(user: User) -> None:
    if not user.is_admin:
        raise TuneryError("Only an admin may do this. Ask one.", code="forbidden")


def find(
    tx: Transaction, user: User, table: type[Owned], row_id: str, param: str | None = None
) -> Owned:
    """Returns a row that the user may see, or raises.

    Another user's row is reported as not found, not as forbidden, so its id reveals nothing.
    """
    row = tx.scalar(select(table).where(table.id == row_id, visible_to(user, table)))
    if row is None:
        noun = _NOUNS[table]
        upload = " Upload one with POST /v1/files." if table is File else ""
        raise TuneryError(
            f"There is no {noun} '{row_id[:100]}'. GET /v1/{noun}s lists them.{upload}",
            code="invalid_reference" if param else "not_found",
            param=param,
        )
    return row


def find_own(tx: Transaction, user: User, table: type[Owned], row_id: str) -> Owned:
    """Returns a row that the user may change, or raises.

    The team can read a shared row and build on it, but only its owner or an admin can change it.
    """
    row = find(tx, user, table, row_id)
    if not (user.is_admin or row.owner_id == user.id):
        message = f"{row.id} is shared for reading. Only its owner or an admin may change it."
        raise TuneryError(message, code="forbidden")
    return row
