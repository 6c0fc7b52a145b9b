"""Every error, in one shape: {"error": {"message", "type", "param", "code"}}."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from sqlalchemy.exc import InterfaceError, OperationalError
from starlette.exceptions import HTTPException

from api.http.union_errors import merge_unions
from core.errors import TuneryError, explain
from core.fixes import Fix
from core.protocol.tasks import Failed

# Any other code is 422: a request that was understood but cannot be honoured.
_STATUS = {
    "invalid_request": 400,
    "invalid_api_key": 401,
    "forbidden": 403,
    "not_found": 404,
    "method_not_allowed": 405,
    "conflict": 409,
    "too_large": 413,
    "invalid_range": 416,
    "limit_reached": 429,
    "internal_error": 500,
    "download_failed": 503,
    "no_worker": 503,
    "database_unavailable": 503,
    "no_room": 503,
    "busy": 503,
    "unavailable": 503,
    "timed_out": 504,
    "disk_full": 507,
}
_SERVERS_FAULT = {
    "out_of_memory",
    "process_crashed",
    "stalled",
    "worker_lost",
    "export_check_failed",
}
# Given as a `model`, an error would be documented with its route's success media type.
_AS_JSON = {"application/json": {"schema": {"$ref": "#/components/schemas/ErrorAnswer"}}}
DOCUMENTED: dict[int | str, dict[str, Any]] = {
    "4XX": {"content": _AS_JSON, "description": "The request is at fault, as the message says."},
    "5XX": {"content": _AS_JSON, "description": "The service is at fault, or not ready."},
}


def error_type(code: str) -> str:
    if _STATUS.get(code, 422) >= 500 or code in _SERVERS_FAULT:
        return "server_error"
    return "authentication_error" if code == "invalid_api_key" else "invalid_request_error"


def error_fixes(error: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Returns the fixes of a stored error, of which any one may be chosen."""
    if error["code"] == "time_limit":
        return [Fix(field="resources.time_limit_seconds", value=None, quote="").model_dump()]
    return list(error.get("fixes", []))


def error_response(
    error: TuneryError, status: int | None = None, headers: Any = None
) -> JSONResponse:
    body = Failed.of(error).model_dump(exclude={"kind"}) | {"type": error_type(error.code)}
    if fixes := error_fixes(body):
        body["fixes"] = fixes
    return JSONResponse({"error": body}, status or _STATUS.get(error.code, 422), headers)


def handle_errors(app: FastAPI) -> None:
    app.add_exception_handler(TuneryError, _known)
    app.add_exception_handler(RequestValidationError, _invalid)
    app.add_exception_handler(HTTPException, _http)
    app.add_exception_handler(Exception, _unexpected)


def _known(_: Request, error: Any) -> JSONResponse:
    return error_response(error)


def _http(request: Request, error: Any) -> JSONResponse:
    code = next((c for c, s in _STATUS.items() if s == error.status_code), "invalid_request")
    message = error.detail
    if error.status_code in (404, 405):
        message = f"There is no route {request.method} {request.url.path}. /docs lists them."
    return error_response(TuneryError(message, code=code), error.status_code, error.headers)


def _unexpected(_: Request, error: Exception) -> JSONResponse:
    return error_response(known_error(error))


def known_error(error: Exception) -> TuneryError:
    known = explain(error)
    if known is error or known.code == "disk_full":
        return known
    if isinstance(error, OperationalError | InterfaceError):
        message, code = "The database does not answer. Try again shortly.", "database_unavailable"
    else:
        message, code = "The service failed. The API's log has the cause.", "internal_error"
    return TuneryError(message, code=code)


def _invalid(_: Request, error: Any) -> JSONResponse:
    return error_response(invalid_request(error.errors()))


def invalid_request(details: Sequence[Any]) -> TuneryError:
    """Turns pydantic's validation errors into one. Each `loc` starts with `body`, `query` etc."""
    details = merge_unions(details)
    problems = [_problem(detail) for detail in details[:10]]
    message = " ".join(f"{param}: {text}" if param else text for param, text in problems)
    code = "unknown_field" if details[0]["type"] == "unknown_field" else "invalid_value"
    fixes = [fix for detail in details[:10] for fix in detail.get("ctx", {}).get("fixes", [])]
    return TuneryError(message, code=code, param=problems[0][0] or None, fixes=fixes)


def _problem(detail: dict[str, Any]) -> tuple[str, str]:
    """Returns the field of one pydantic error as the user wrote it, and what to do about it."""
    context = detail.get("ctx", {})
    if detail["type"] == "json_invalid":
        return "", f"The body is not JSON: {context['error']} at character {detail['loc'][-1]}."
    if isinstance(detail.get("input"), bytes):
        return "", "Send the body as JSON, with the header Content-Type: application/json."
    path = [str(part) for part in detail["loc"][1:] if not str(part).startswith(("<", "["))]
    outer = [path.pop(0)] if path[:1] == ["spec"] else []  # a sweep holds its job's spec there
    if path[:1] in (["algorithm"], ["quantization"]):
        del path[1:2]  # pydantic's name for the union's member, not a field
    if path[:2] == ["algorithm", "objective"] or path[:1] == ["trackers"]:
        del path[2:3]
    path = outer + path
    param = ".".join([*path, context["field"]] if context.get("field") else path)
    text = detail["msg"].rstrip(".") + ("" if detail["msg"].endswith("?") else ".")
    if detail["type"] == "union_tag_invalid":
        text = f"'{context['tag']}' is not known. Use one of {context['expected_tags']}."
    elif detail["type"] == "string_pattern_mismatch":
        has_control_code = not str(detail["input"]).isprintable()
        text = (
            "Remove the line break, tab or other control character."
            if has_control_code
            else "This is not in the form that the field takes. /docs describes it."
        )
    elif detail["type"] == "missing":
        text = "This field is required." if param else "A JSON body is required."
    return param[:200], text[:2000]
