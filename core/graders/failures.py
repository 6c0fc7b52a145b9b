"""The errors of graders, and of calls to the process of a job's owner."""

from core.errors import TuneryError
from core.graders.answer import GraderFault
from core.protocol.calls import CLIENT_GONE


class GradingError(TuneryError):
    """Completions could not be graded. The weights are sound, so training saves them first."""


class ClientGone(GradingError):
    """The owner's process has gone. The job leaves its devices, and waits for another."""

    def __init__(self, message: str) -> None:
        super().__init__(message, code=CLIENT_GONE)


class CallFailed(GraderFault):
    """A method in the owner's process raised an exception, on every try."""


class CallTimedOut(CallFailed):
    """A method in the owner's process ran past its time limit."""
