"""Links that download without a key."""

from typing import Literal
from urllib.parse import quote, unquote

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from api.http.dependencies import Caller, TheService
from api.http.links import DOWNLOADS, token_for
from core.spec.base import Record, Section
from core.store.accounts import key_of

router = APIRouter(tags=["Artifacts"])


class NewLink(Section):
    """A download to link to."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"path": "/v1/jobs/job-123/artifacts/merged"}]}
    )

    path: str = Field(max_length=2000, pattern=DOWNLOADS)
    """The URL path of an artifact, one of its files, a log or an upload's content."""
    expires_in: int = Field(600, ge=1, le=3600)
    """Seconds within which the download must begin, or resume."""


class Link(Record):
    """A link to one download."""

    object: Literal["link"] = "link"
    """The kind of object."""
    url: str
    """The path with its signature. Put the service's address before it."""
    expires_at: int
    """When it stops working, unless its key is revoked before."""


@router.post("/links")
def create_link(
    new: NewLink, request: Request, response: Response, service: TheService, _: Caller
) -> Link:
    """Create a URL that downloads one path as the caller, with no `Authorization` header: for a
    browser, or for `wget` on another box. Whether the caller may read that path is decided when the
    link is used."""
    with service.database.read() as tx:
        key = key_of(tx, request.state.key)
    path, expires_at = unquote(new.path), int(tx.now) + new.expires_in
    response.headers["Cache-Control"] = "no-store"
    url = f"{quote(path)}?link={token_for(service, key, path, expires_at)}"
    return Link(url=url, expires_at=expires_at)
