"""Finds which service to call, and with which key."""

import json
import os
import socket
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from tunery.errors import AuthenticationError, TuneryError, Unreachable
from tunery.installation import has_service

DEFAULT_URL = "http://127.0.0.1:8000"
GIVEN = "the caller"  # the source of a key that was passed in


@dataclass
class Connection:
    url: str
    key: str = field(repr=False)
    key_source: str
    url_hint: str
    """Where to look if the URL is wrong."""
    home: Path | None = None
    """Set if the key is that folder's admin key, which goes only to that folder's live API."""
    may_move: bool = False

    def current_url(self) -> str:
        """Returns the URL for the next request.

        With a home's admin key, it first checks that the API is still live: once it has stopped,
        another program may have its port.
        """
        if self.home is None or self.url in (live := live_urls(self.home)):
            return self.url
        if not (live and self.may_move):
            raise _not_running(self.home)
        self.url = live[0]
        return self.url


def find_connection(url: str | None = None, key: str | None = None) -> Connection:
    named, hint = named_url() if url is None else url, _url_hint(url)
    url = find_url(named)
    if key is not None:  # an empty key is an error, and must not fall back to the admin's
        return Connection(url, _checked_key(key, GIVEN), GIVEN, hint)
    key, source = os.environ.get("TUNERY_API_KEY"), "TUNERY_API_KEY"
    if not key:
        key, source = Logins.read().keys.get(url), str(Logins.path())
    if key:
        return Connection(url, _checked_key(key, source), source, hint)
    return _as_admin(url, hint, may_move=not named)


def _url_hint(given: str | None) -> str:
    if given:
        return "Check the URL"
    if os.environ.get("TUNERY_URL"):
        return "Check TUNERY_URL"
    if Logins.read().url:
        return "Check the URL of your last `tunery login`, which `tunery logout` forgets"
    return "Name the service with `tunery login URL`, or TUNERY_URL"


def find_url(url: str | None = None) -> str:
    url = named_url() if url is None else url  # an empty URL is a mistake, and is refused
    return next(iter(live_urls(home())), DEFAULT_URL) if url is None else _checked_url(url)


def named_url() -> str | None:
    return os.environ.get("TUNERY_URL") or Logins.read().url


def home() -> Path:
    return Path(os.environ.get("TUNERY_HOME") or "~/.tunery").expanduser()


def is_loopback(url: str) -> bool:
    return urlsplit(url).hostname in ("127.0.0.1", "localhost", "::1")


def live_urls(folder: Path) -> list[str]:
    """Returns the URLs of a home's live APIs on this host. Each locks its address file."""
    if sys.platform == "win32":  # no service runs there
        return []
    import fcntl

    found = []
    for path in _records(folder):
        try:
            with path.open() as file:
                record = json.load(file)
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            found += [record["url"]] if record["host"] == socket.gethostname() else []
        except (OSError, ValueError):
            continue
    return found


def _records(folder: Path) -> list[Path]:
    return sorted(folder.glob("addresses/*.json")) if os.access(folder, os.X_OK) else []


def _as_admin(url: str, hint: str, *, may_move: bool) -> Connection:
    folder, key, source = home(), os.environ.get("TUNERY_ADMIN_KEY"), "TUNERY_ADMIN_KEY"
    if not key and os.access(file := folder / "admin.key", os.R_OK):
        key, source = file.read_text(), str(file)
    live = live_urls(folder)
    for recorded in live:
        if key and url.replace("//localhost:", "//127.0.0.1:") == recorded:
            return Connection(recorded, _checked_key(key, source), source, hint, folder, may_move)
    # Trust TUNERY_URL in two cases. Under Docker Compose the API leaves no record here, though an
    # earlier `serve` may have. And TUNERY_URL may name a proxy in front of the live API.
    is_named = url == _plain(os.environ.get("TUNERY_URL", ""))
    is_paired = is_named and (source == "TUNERY_ADMIN_KEY" or bool(live))
    if key and is_loopback(url) and (is_paired or not live):
        if _records(folder) and not is_paired:
            raise _not_running(folder)
        return Connection(url, _checked_key(key, source), source, hint)
    to_serve = " To start a service here, run `tunery serve`." if has_service() else ""
    raise AuthenticationError(
        f"There is no key for {url}. Run `tunery login {url}`, or set TUNERY_API_KEY; an admin "
        f"makes one with `tunery keys create`.{to_serve}",
        code="no_api_key",
    )


def _not_running(folder: Path) -> Unreachable:
    return Unreachable(
        f"The service in {folder} is not running. Start it with `tunery serve`, or name another "
        "with `tunery login URL` or TUNERY_URL.",
        code="not_running",
    )


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.fragment or parts.username or not url.isprintable():
        message = f"The service's URL, in TUNERY_URL or as given, must look like {DEFAULT_URL}."
        raise TuneryError(message, code="invalid_setting", param="url")
    return _plain(parts.geturl())


def _plain(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/v1")


def _checked_key(key: str, source: str) -> str:
    """Returns the key, or raises if it cannot be a header. httpx's own error would quote it."""
    if not ((key := key.strip()) and key.isascii() and key.isprintable()):
        message = f"The key from {source} is empty, or has characters that no key has."
        raise AuthenticationError(message, code="invalid_api_key")
    return key


@dataclass
class Logins:
    """What `tunery login` has stored: a key for each URL, and the URL to use."""

    url: str | None = None
    keys: dict[str, str] = field(default_factory=dict, repr=False)

    @staticmethod
    def path() -> Path:
        folder = Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config").expanduser()
        return folder / "tunery" / "login.json"

    @classmethod
    def read(cls) -> "Logins":
        if not os.access(cls.path(), os.F_OK):
            return cls()
        try:
            stored = json.loads(cls.path().read_bytes())
            return cls(stored["url"], dict(stored["keys"]))
        except (OSError, ValueError, KeyError, TypeError) as error:
            message = f"{cls.path()} cannot be read. Delete it, and run `tunery login` again."
            raise TuneryError(message, code="invalid_setting") from error

    def write(self) -> None:
        self.path().parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, staged = tempfile.mkstemp(dir=self.path().parent)  # its mode is 0600
        with os.fdopen(handle, "w") as file:
            json.dump(vars(self), file, indent=1)
        Path(staged).replace(self.path())
