"""The commands login and logout."""

import getpass
import os
import sys
from typing import Annotated

import typer

from tunery.commands import base, output
from tunery.commands.base import UsageError
from tunery.connection import Logins, find_url

Url = Annotated[
    str | None, typer.Argument(metavar="URL", help="By default, the service that is in use.")
]


def login(url: Url = None) -> None:
    """Check a key, and store it for a service.

    The key is asked for, or read from standard input. Later commands call that service."""
    url = find_url(url)
    key = getpass.getpass(f"Key for {url}: ") if sys.stdin.isatty() else sys.stdin.readline()
    if not (key := key.strip()):
        raise UsageError("No key was given. An admin makes one with `tunery keys create`.")
    user = base.connect(url, key).request("GET", "/users/me")
    Logins(url, Logins.read().keys | {url: key}).write()
    output.emit({"object": "login", "url": url, "user": user["name"], "path": str(Logins.path())})
    output.say(f"Logged in to {url} as {user['name']}. The key is in {Logins.path()}.")
    for name in ("TUNERY_URL", "TUNERY_API_KEY"):
        if os.environ.get(name, "").rstrip("/") not in ("", url, key):
            output.remark(f"{name} is set, and goes before this login.")


def logout(url: Url = None) -> None:
    """Forget a service's stored key."""
    logins = Logins.read()
    url = find_url(logins.url if url is None else url)
    if had_key := url in logins.keys:
        del logins.keys[url]
        Logins(None if logins.url == url else logins.url, logins.keys).write()
    output.emit({"object": "logout", "url": url, "had_key": had_key})
    output.say(f"Forgot the key for {url}." if had_key else f"No key is stored for {url}.")
