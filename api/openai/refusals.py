"""Errors as OpenAI's clients expect them."""

import logging
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from api.http.errors import error_response, invalid_request, known_error
from core.errors import TuneryError
from core.store.tables import new_id

logger = logging.getLogger("tunery")
Handler = Callable[[Request], Coroutine[Any, Any, Response]]


class OpenAiRoute(APIRoute):
    """A route that reports errors as OpenAI's client expects.

    A bad request, or one that does not suit the job's status, is a 400 (BadRequestError). The
    client retries after a 429 or 5xx with no idempotency key, which could create a job twice, so it
    is told to retry only GET requests.
    """

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def handle_as_openai(request: Request) -> Response:
            response = await _answer(handle, request)
            if response.status_code in (409, 422):
                response.status_code = 400
            if response.status_code >= 400 and request.method != "GET":
                response.headers["x-should-retry"] = "false"
            return response

        return handle_as_openai


async def _answer(handle: Handler, request: Request) -> Response:
    request_id = new_id("req")
    try:
        response = await handle(request)
    except HTTPException:
        raise
    except RequestValidationError as error:
        response = error_response(invalid_request(error.errors()))
    except Exception as error:
        if not isinstance(error, TuneryError):
            logger.exception("%s failed: %s %r", request_id, request.method, request.url.path)
        response = error_response(known_error(error))
    response.headers["x-request-id"] = request_id  # the scripts in OpenAI's guides read it
    return response
