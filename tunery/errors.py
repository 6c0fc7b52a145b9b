"""What the client raises."""

import copyreg
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tunery.types import Job


class TuneryError(Exception):
    """The base of the client's errors.

    `code` is a stable word for programs, `param` the field at fault, and `status` the HTTP status,
    if there was a response. `fixes` are the settings that the message proposes, each with a `field`
    and a `value`.
    """

    fixes: Sequence[dict[str, Any]] = ()

    def __init__(
        self, message: str, *, code: str, param: str | None = None, status: int | None = None
    ) -> None:
        super().__init__(message)
        self.message, self.code, self.param, self.status = message, code, param, status

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        # A process pool pickles errors, and would call __init__ without its keywords.
        return copyreg.__newobj__, (type(self), self.message), vars(self)  # type: ignore[attr-defined]


class Unreachable(TuneryError):
    """No complete response came, even after all the retries that were safe."""

    def __init__(self, message: str, *, code: str = "unreachable", was_sent: bool = False) -> None:
        super().__init__(message, code=code)
        self.was_sent = was_sent


class APIError(TuneryError):
    """The service responded with an error."""

    retry_after: float | None = None
    """The seconds that the service says to wait before retrying."""


class InvalidRequestError(APIError):
    """400, 413 or 422: the spec, the data or the request is at fault."""


class AuthenticationError(APIError):
    """401 or 403: the key is missing or not valid, or may not do this."""


class NotFoundError(APIError):
    """404: there is no such thing, or it is someone else's."""


class ConflictError(APIError):
    """409: the job's or the file's state does not allow this."""


class JobFailed(TuneryError):
    """The job that was waited for has failed. `code` and `param` are those of its `error`."""

    def __init__(self, job: "Job") -> None:
        assert job.error
        message = f"{job.id} failed: {job.error.message}"
        super().__init__(message, code=job.error.code, param=job.error.param)
        self.job = job
        self.fixes = [fix.model_dump() for fix in job.error.fixes]


class JobCancelled(TuneryError):
    """The job that was waited for was cancelled."""

    def __init__(self, job: "Job") -> None:
        super().__init__(f"{job.id} was cancelled.", code="cancelled")
        self.job = job


class WaitTimeout(TuneryError):
    """The wait timed out. The job itself goes on."""

    def __init__(self, job: "Job") -> None:
        message = f"The time to wait is over, and {job.id} is still {job.status}."
        super().__init__(message, code="wait_timeout")
        self.job = job
