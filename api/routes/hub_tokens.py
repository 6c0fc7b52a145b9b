"""Each user's own Hugging Face token."""

import re
from typing import Annotated, Literal

from fastapi import APIRouter
from pydantic import AfterValidator, Field
from sqlalchemy import delete

from api.http.dependencies import Caller, TheService
from api.routes.users import Named
from core.service import Service
from core.spec.base import Record, Section, invalid
from core.store import hub_tokens, people
from core.store.database import Transaction
from core.store.tables import HubToken, User

router = APIRouter(prefix="/users/{user}/hub-token", tags=["Team"])
# A mirror's tokens have other forms. A short one would be hidden in logs wherever it is a word.
_TOKEN = re.compile(r"hf_[\w.~+/=-]{3,}|[\w.~+/=-]{20,}", re.ASCII)


def _check_token(given: str) -> str:
    token = given.strip()
    if token.startswith("tk-"):
        raise invalid(None, "This is a key of Tunery's. Give a token from the hub, as `hf_…`.")
    if not _TOKEN.fullmatch(token):
        problem = (
            "This is not a Hugging Face token, which is one word that starts with `hf_`. Copy one "
            "from Settings, Access Tokens on the hub."
        )
        raise invalid(None, problem)
    return token


class NewHubToken(Section):
    """A token to store."""

    token: Annotated[str, Field(max_length=4000, repr=False), AfterValidator(_check_token)]
    """A token from Settings, Access Tokens on the hub. Read access is enough."""


class HubTokenView(Record):
    """Whether a user has a Hugging Face token. No part of the token is ever shown."""

    object: Literal["hub_token"] = "hub_token"
    """The kind of object."""
    user: str
    """The user's name."""
    status: Literal["none", "stored", "unreadable"]
    """It is `unreadable` if the service has lost the key that encrypted it."""
    created_at: int | None
    """When it was stored."""


@router.put("")
def set_hub_token(
    user: Named, new: NewHubToken, service: TheService, caller: Caller
) -> HubTokenView:
    """Store or replace a user's token, encrypted. Their plans, jobs and chat then use it for gated
    and private models and data sets. The hub first sees it when one of those needs it."""
    with service.database.write() as tx:
        owner = people.find_user(tx, caller, user)
        hub_tokens.store(tx, service.cipher, owner, new.token)
        return _view(tx, service, owner)


@router.get("")
def get_hub_token(user: Named, service: TheService, caller: Caller) -> HubTokenView:
    """Say whether a user has stored a token."""
    with service.database.read() as tx:
        return _view(tx, service, people.find_user(tx, caller, user))


@router.delete("")
def delete_hub_token(user: Named, service: TheService, caller: Caller) -> HubTokenView:
    """Remove a user's token, if there is one. Their work then uses the worker's `HF_TOKEN`."""
    with service.database.write() as tx:
        owner = people.find_user(tx, caller, user)
        tx.execute(delete(HubToken).where(HubToken.user_id == owner.id))
        return _view(tx, service, owner)


def _view(tx: Transaction, service: Service, user: User) -> HubTokenView:
    stored = tx.get(HubToken, user.id)
    if stored is None:
        return HubTokenView(user=user.name, status="none", created_at=None)
    return HubTokenView(
        user=user.name,
        status="stored" if service.cipher.decrypt(stored.encrypted) else "unreadable",
        created_at=int(stored.created_at),
    )
