"""Signed download links. A browser streams to disk only from a plain URL, with no auth header."""

import hmac
import re

from sqlalchemy import select

from core.errors import TuneryError
from core.service import Service
from core.store.accounts import is_valid_key, secret_from
from core.store.tables import ApiKey, User

DOWNLOADS = r"^/v1/(files/[^/?#]+/content|jobs/[^/?#]+/(logs|artifacts/[^?#]+))$"
_TOKEN = re.compile(r"([\w-]{1,64})\.(\d{1,12})\.([0-9a-f]{64})", re.ASCII)


def token_for(service: Service, key: ApiKey, path: str, expires_at: int) -> str:
    return f"{key.id}.{expires_at}.{_signature(service, key, path, expires_at)}"


def user_of_link(service: Service, token: str, method: str, path: str) -> User:
    if method == "GET" and (parts := _TOKEN.fullmatch(token)):
        key_id, expires_at, signature = parts[1], int(parts[2]), parts[3]
        with service.database.read() as tx:
            key = tx.scalar(select(ApiKey).join(User).where(ApiKey.id == key_id, is_valid_key))
        if key and tx.now < expires_at:
            expected = _signature(service, key, path, expires_at)
            if hmac.compare_digest(signature, expected):
                return key.user
    message = "The link has expired, or is not for this download. Make one with POST /v1/links."
    raise TuneryError(message, code="invalid_api_key")


def _signature(service: Service, key: ApiKey, path: str, expires_at: int) -> str:
    """Returns the signature of a link.

    The secret is kept out of SQL, so a copy of the database cannot sign links. The key's hash is
    signed too, so replacing the admin key invalidates its links.
    """
    secret = secret_from(service.storage.home / "links.key")
    signed = f"{key.sha256}\n{expires_at}\n{path}"
    return hmac.new(secret.encode(), signed.encode(), "sha256").hexdigest()
