"""Users, their keys, and what each may see."""

import hashlib
import os
import secrets
from pathlib import Path
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, select, true

from core.errors import TuneryError
from core.folders import flush
from core.store.database import Transaction
from core.store.tables import ApiKey, File, Job, PlanRequest, User, new_id

Owned = TypeVar("Owned", File, Job, PlanRequest)
_FIRST_KEY = "key-admin"
_NOUNS = {File: "file", Job: "job", PlanRequest: "plan"}


def admin_key_from(path: Path) -> str:
    """The key in the file, made on first use and readable by its owner alone."""
    if not path.exists():
        staged = path.with_suffix(f".{os.getpid()}")
        staged.touch(mode=0o600)
        staged.write_text(f"tk-{secrets.token_urlsafe(32)}\n")
        flush(staged)
        staged.rename(path)
    if key := path.read_text().strip():
        return key
    raise TuneryError(f"{path} is empty. Delete it to get a new key.", code="invalid_setting")


def set_admin_key(tx: Transaction, key: str) -> None:
    """Make `key` the admin's, in place of the one before."""
    row = tx.get(ApiKey, _FIRST_KEY)
    if row is None:
        admin = User(id=new_id("user"), name="admin", is_admin=True, created_at=tx.now)
        tx.add(admin)
        tx.flush()
        row = ApiKey(id=_FIRST_KEY, user_id=admin.id, name="admin", created_at=tx.now)
        tx.add(row)
    row.sha256 = _digest(key)


def user_of(tx: Transaction, key: str) -> User | None:
    valid = (ApiKey.sha256 == _digest(key)) & ApiKey.revoked_at.is_(None)
    return tx.scalar(select(User).join(ApiKey).where(valid))


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def visible_to(user: User, table: Any) -> ColumnElement[bool]:
    return true() if user.is_admin else table.owner_id == user.id


def find(
    tx: Transaction, user: User, table: type[Owned], row_id: str, param: str | None = None
) -> Owned:
    """Another user's row is not found, rather than forbidden: its id tells nothing."""
    row = tx.scalar(select(table).where(table.id == row_id, visible_to(user, table)))
    if row is None:
        noun = _NOUNS[table]
        raise TuneryError(
            f"There is no {noun} '{row_id[:100]}'. Give the `id` that POST /v1/{noun}s answered.",
            code="invalid_reference" if param else "not_found",
            param=param,
        )
    return row
