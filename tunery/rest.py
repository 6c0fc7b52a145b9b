"""Calling the service from a command. A refusal ends the command with its message."""

import os
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

DEFAULT_URL = "http://127.0.0.1:8000"


def call(method: str, *path: str, **request: Any) -> Any:
    import httpx  # here, so that `tunery serve` does not wait for it

    url = (os.environ.get("TUNERY_URL") or DEFAULT_URL).rstrip("/")
    address = "/".join([url, "v1", *(quote(part, safe="") for part in path)])
    try:
        headers = {"Authorization": f"Bearer {_key(url)}"}
        answer = httpx.request(method, address, headers=headers, timeout=60, **request)
        body = answer.json()
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        sys.exit(f"No Tunery answers at {url} ({type(error).__name__}). Check TUNERY_URL.")
    if answer.is_error:
        sys.exit(body["error"]["message"] if "error" in body else f"{url} answered: {body}")
    return body


def everything(path: str, **filters: str) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    while True:
        page = call("GET", path, params=filters | ({"after": items[-1]["id"]} if items else {}))
        items += page["data"]
        if not page["has_more"]:
            return items


def _key(url: str) -> str:
    """On the box itself the admin key will do. It is never sent to another host."""
    if key := os.environ.get("TUNERY_API_KEY"):
        return key.strip()
    file = Path(os.environ.get("TUNERY_HOME") or "~/.tunery").expanduser() / "admin.key"
    if urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1"):
        if key := os.environ.get("TUNERY_ADMIN_KEY"):
            return key.strip()
        if os.access(file, os.R_OK):
            return file.read_text().strip()
    sys.exit("Set TUNERY_API_KEY to your key. An admin makes one with `tunery keys create`.")
