"""Checks webhook URLs against the operator's list, as the API can reach hosts that users can't."""

import httpx

from core.errors import TuneryError
from core.settings import WEBHOOK_HOST


def allowed_url(text: str, hosts: list[str]) -> httpx.URL:
    """Returns the parsed URL, or raises if its host is not allowed.

    Send to the returned object, because another parser might read another host from the text.
    """
    url = _parse(text)
    host = url.raw_host.decode()
    if not any(_covers(entry, host, url) for entry in hosts):
        place = url.netloc.decode()
        allowed = f"Allowed are: {', '.join(hosts)}." if hosts else "No host is allowed yet."
        raise TuneryError(
            f"Webhooks may not go to {place}. {allowed} Ask the operator to add {place} to "
            "TUNERY_WEBHOOK_HOSTS on the API.",
            code="host_not_allowed",
            param="url",
        )
    return url


def _parse(text: str) -> httpx.URL:
    try:
        url = httpx.URL(text)
        is_whole = url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) < 2**16
    except (httpx.InvalidURL, UnicodeError):
        is_whole = False
    if not is_whole:
        message = "Give a whole http or https URL, such as https://hooks.example.com/tunery."
    elif url.userinfo:
        message = "Leave the user and password out of the URL. Check each message's signature."
    else:
        return url
    raise TuneryError(message, code="invalid_value", param="url")


def _covers(entry: str, host: str, url: httpx.URL) -> bool:
    """Returns whether an allowed entry matches the URL.

    An entry without a port allows only the scheme's default port, not every service on the host.
    """
    parts = WEBHOOK_HOST.fullmatch(entry)
    assert parts
    usual = 443 if url.scheme == "https" else 80
    if int(parts["port"] or usual) != (usual if url.port is None else url.port):
        return False
    name = parts["name"] or parts["ipv6"]
    if name.startswith("*."):
        return host.endswith(name[1:]) and bool(WEBHOOK_HOST.fullmatch(host))
    return host == name
