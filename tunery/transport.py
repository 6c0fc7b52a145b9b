"""HTTP: errors as exceptions, retries where they are safe, and server-sent events."""

import json
import logging
import math
import random
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from httpx_sse import EventSource

from tunery import errors
from tunery.connection import GIVEN, Connection, is_loopback
from tunery.errors import APIError, ConflictError, NotFoundError, TuneryError, Unreachable
from tunery.types import Job

T = TypeVar("T")
log = logging.getLogger("tunery.client")
# A service that has never responded more likely has a wrong URL than is restarting.
FIRST_CONTACT_SECONDS = 2
LONGEST_PAUSE_SECONDS = 5
# For plans and chat, which may wait for a model's download. The service has its own limits.
UNHURRIED = httpx.Timeout(3600, connect=10)
_ERRORS: dict[int, type[APIError]] = {
    **dict.fromkeys([400, 413, 422], errors.InvalidRequestError),
    **dict.fromkeys([401, 403], errors.AuthenticationError),
    404: NotFoundError,
    409: ConflictError,
}
_PASSING = {"database_unavailable", "busy", "no_room"}
_deadline = ContextVar("deadline", default=math.inf)


@contextmanager
def waiting_until(deadline: float, job: Job | str) -> Iterator[None]:
    """Makes the requests in the block give up at the deadline, even in an outage or a hang."""
    before = _deadline.set(deadline)
    try:
        yield
    except TuneryError as error:
        if time.monotonic() < deadline or not _may_pass(error) or isinstance(job, str):
            raise
        late = errors.WaitTimeout(job)
        late.message = f"The time to wait is over, with no news of {job.id}. {error}"
        raise late from error
    finally:
        _deadline.reset(before)


class Transport:
    def __init__(self, connection: Connection, timeout: float, retry_seconds: float) -> None:
        self.connection, self.retry_seconds, self._has_answered = connection, retry_seconds, False
        self.http = httpx.Client(
            headers={"Authorization": f"Bearer {connection.key}"},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            # Loading the certificates is slow, and plain HTTP has no use for them.
            verify=connection.url.startswith("https:") or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            # A proxy from the environment must not see the keys of a service on this box.
            trust_env=not (connection.home or is_loopback(connection.url)),
        )

    @contextmanager
    def open(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        """Sends a request once, and yields the response with its body unread."""
        url = self.connection.current_url()
        if "json" in request:  # as ASCII, so that the service can name a lone surrogate's field
            request["content"] = json.dumps(request.pop("json"))
            request["headers"] = request.get("headers", {}) | {"Content-Type": "application/json"}
        try:
            str(httpx.QueryParams(request.get("params")))
        except UnicodeEncodeError as error:
            raise TuneryError(f"{error.object!a} is not UTF-8.", code="invalid_value") from None
        if (left := _deadline.get() - time.monotonic()) < (self.http.timeout.read or math.inf):
            request["timeout"] = max(left, 1)
        try:
            with self.http.stream(method, f"{url}/v1{path}", **request) as answer:
                if not answer.is_success:
                    raise _refusal(answer, self.connection)
                self._has_answered = True
                yield answer
        except (httpx.RequestError, httpx.InvalidURL) as error:
            was_sent = not isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
            cause = str(error).rstrip(".") or type(error).__name__
            message = f"No Tunery answers at {url} ({cause})."
            if not self._has_answered:
                message += f" Is it running? {self.connection.url_hint}."
            raise Unreachable(message, was_sent=was_sent) from error

    def send(self, method: str, path: str, **request: Any) -> Any:
        """Sends a request once, and returns its JSON."""
        with self.open(method, path, **request) as answer:
            with suppress(ValueError):
                if isinstance(found := json.loads(answer.read()), dict):
                    return found
            raise _not_tunery(answer, self.connection)

    def call(self, method: str, path: str, **request: Any) -> Any:
        """Sends a request with retries. Use it only for one that is safe to receive twice."""
        return self.retrying(lambda: self.send(method, path, **request))

    def retrying(self, attempt: Callable[[], T]) -> T:
        outage = Outage(self)
        while True:
            try:
                return attempt()
            except TuneryError as error:
                outage.sit_out(error)

    def once(self, act: Callable[[], T], outcome: Callable[[], T | None] | None = None) -> T:
        """Calls `act` with retries, for a request that must not take effect twice.

        After a lost response, `outcome` checks whether it took effect. Without `outcome`, the
        request is repeated only if it was never sent.
        """
        outage, is_in_doubt = Outage(self), False
        while True:
            try:
                return act()
            except TuneryError as error:
                is_in_doubt |= _may_have_arrived(error)
                if is_in_doubt and outcome is None:
                    error.message += " The request may have been carried out: look, then repeat it."
                    raise
                # A conflict may be with the first try, which arrived late.
                is_refused = isinstance(error, ConflictError | NotFoundError)
                if not is_refused:
                    outage.sit_out(error)
                if is_in_doubt and outcome and (found := outcome()) is not None:
                    return found
                if is_refused:
                    raise

    @property
    def patience(self) -> float:
        most = math.inf if self._has_answered else FIRST_CONTACT_SECONDS
        return min(self.retry_seconds, most)


class Outage:
    """The growing pauses between the tries of one request."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self.end()

    def end(self) -> None:
        self._began: float | None = None
        self._tries = count()

    def sit_out(self, error: TuneryError) -> None:
        """Waits before the next try. Raises the error if it is permanent or has lasted too long."""
        now, tries = time.monotonic(), next(self._tries)
        self._began = self._began or now
        left = min(self._began + self._transport.patience, _deadline.get()) - now
        if left <= 0 or not _may_pass(error):
            raise error
        asked = error.retry_after if isinstance(error, APIError) else None
        if tries == (0 if asked else 4) and left > FIRST_CONTACT_SECONDS:
            log.warning("%s Trying again for %.0f s.", error, left)
        pause = min(0.1 * 2 ** min(tries, 10), LONGEST_PAUSE_SECONDS) * random.uniform(0.75, 1)
        time.sleep(min(asked or pause, left))


def route(*parts: str) -> str:
    """Returns a URL path from parts, escaped so that no id can reach another route."""
    for part in parts:
        if part in ("", ".", ".."):
            raise NotFoundError(f"'{part}' is not an id.", code="not_found")
    return "".join(f"/{quote(part, safe='', errors='replace')}" for part in parts)


def sent_events(answer: httpx.Response) -> Iterator[str]:
    """Returns the data of each whole event. The comments that keep a stream alive have none."""
    return (event.data for event in EventSource(answer).iter_sse() if event.data)


def api_error(error: dict[str, Any], status: int | None = None) -> APIError:
    kind = _ERRORS.get(status or 0, APIError)
    made = kind(error["message"], code=error["code"], param=error.get("param"), status=status)
    made.fixes = error.get("fixes", [])
    return made


def _refusal(answer: httpx.Response, connection: Connection) -> TuneryError:
    try:
        error = api_error(json.loads(answer.read())["error"], answer.status_code)
    except (ValueError, KeyError, TypeError):
        if answer.status_code not in (502, 503, 504):
            return _not_tunery(answer, connection)
        message = f"No Tunery answers at {connection.url}: a proxy there says {answer.status_code}."
        return Unreachable(message, was_sent=True)
    if not isinstance(error.code, str):  # as from vLLM, whose port is also 8000
        return _not_tunery(answer, connection)
    if error.status == 401 and connection.key_source != GIVEN:
        error.message += f" This one is from {connection.key_source}."
    if (seconds := answer.headers.get("retry-after", "")).isdecimal():
        error.retry_after = float(seconds)
    return error


def _not_tunery(answer: httpx.Response, connection: Connection) -> APIError:
    moved = f", and points to {answer.headers['location']}" if answer.has_redirect_location else ""
    said = f"{connection.url} answers {answer.status_code}, not as Tunery does{moved}"
    message = f"{said}. {connection.url_hint}."
    return APIError(message, code="unexpected_answer", status=answer.status_code)


def _may_pass(error: TuneryError) -> bool:
    return isinstance(error, Unreachable) or error.code in _PASSING


def _may_have_arrived(error: TuneryError) -> bool:
    if isinstance(error, Unreachable):
        return error.was_sent
    return error.code == "database_unavailable"  # it may have failed after the commit
