"""Checks a request's key and size before any of its body is read."""

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, QueryParams
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from api.http.errors import error_response
from api.http.links import user_of_link
from core.errors import TuneryError
from core.service import Service
from core.spec.chat import MAX_REQUEST_BYTES
from core.store.accounts import user_of, why_invalid
from core.store.tables import User

MAX_JSON_BYTES = 2**20
MULTIPART_OVERHEAD = 2**16


class AuthMiddleware:
    """Authenticates every request under /v1, so that no route can forget to."""

    def __init__(self, app: ASGIApp, service: Service) -> None:
        self._app, self._service = app, service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or not path.startswith("/v1"):
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        limit, too_large = self._size_limit(path)
        try:
            user = await run_in_threadpool(self._caller, scope, path, headers)
            if int(headers.get("content-length", 0)) > limit:
                raise TuneryError(too_large, code="too_large")
            if "\0" in path or b"%00" in scope["query_string"]:
                raise TuneryError("The URL holds a NUL. Remove it.", code="invalid_request")
        except TuneryError as error:
            challenge = {"WWW-Authenticate": "Bearer"} if error.code == "invalid_api_key" else None
            return await error_response(error, headers=challenge)(scope, receive, send)
        scope.setdefault("state", {})["user"] = user
        scope["state"]["key"] = headers.get("authorization", "").partition(" ")[2].strip()
        await self._app(scope, _limited(receive, limit, too_large), send)

    def _caller(self, scope: Scope, path: str, headers: Headers) -> User:
        if token := QueryParams(scope["query_string"]).get("link"):
            return user_of_link(self._service, token, scope["method"], path)
        return self._authenticate(headers.get("authorization", ""))

    def _authenticate(self, header: str) -> User:
        scheme, _, key = header.partition(" ")
        message = (
            "Send a key as 'Authorization: Bearer KEY'. The first is in admin.key, in TUNERY_HOME."
        )
        if scheme.lower() == "bearer" and key.strip():
            with self._service.database.read() as tx:
                if user := user_of(tx, key.strip()):
                    return user
                message = why_invalid(tx, key.strip())
        raise TuneryError(message, code="invalid_api_key")

    def _size_limit(self, path: str) -> tuple[int, str]:
        if path == "/v1/chat/completions":
            most = MAX_REQUEST_BYTES
            return most, f"A chat request may have up to {most:,} bytes. Send smaller images."
        if path != "/v1/files":
            fix = "Upload data with POST /v1/files, and name it by its id."
            return MAX_JSON_BYTES, f"A request may have up to {MAX_JSON_BYTES:,} bytes. {fix}"
        most = self._service.settings.max_upload_bytes
        return most + MULTIPART_OVERHEAD, upload_too_large(most)


def upload_too_large(most: int) -> str:
    return (
        f"An upload may have up to {most:,} bytes (TUNERY_MAX_UPLOAD_BYTES). Gzip the file, or put "
        "it under TUNERY_DATA_ROOTS."
    )


def _limited(receive: Receive, limit: int, too_large: str) -> Receive:
    """Wraps `receive` to enforce the size limit on a body that does not state its length."""
    received = 0

    async def receive_within_limit() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise HTTPException(413, too_large)  # FastAPI lets only this type through here
        return message

    return receive_within_limit
