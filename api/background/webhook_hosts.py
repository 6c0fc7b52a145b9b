"""Where webhooks may go. The API reaches hosts that its users may not, so the operator says."""

import httpx

from core.errors import TuneryError
from core.settings import WEBHOOK_HOST


def allowed_url(text: str, hosts: list[str]) -> httpx.URL:
    """Send to what this returns: another parser might read another host from the text."""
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
    """An entry without a port stands for the scheme's own, and not for every service there."""
    parts = WEBHOOK_HOST.fullmatch(entry)
    assert parts
    usual = 443 if url.scheme == "https" else 80
    if int(parts["port"] or usual) != (usual if url.port is None else url.port):
        return False
    name = parts["name"] or parts["ipv6"]
    if name.startswith("*."):
        return host.endswith(name[1:]) and bool(WEBHOOK_HOST.fullmatch(host))
    return host == name
