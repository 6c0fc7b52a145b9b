"""The request and response bodies for a user's process that serves graders and environments."""

from typing import Annotated, Any, Literal

from pydantic import Field

from core.protocol.calls import Call, TrialCall
from core.spec.base import Record, Section
from core.spec.graders import NO_CONTROL_CODES

Name = Annotated[str, Field(min_length=1, max_length=200, pattern=NO_CONTROL_CODES)]
Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


class ConnectionRequest(Section):
    """A process's offer to serve handlers for some of the caller's jobs."""

    jobs: list[Name] = Field(min_length=1, max_length=1000)
    """The ids of the jobs."""
    handlers: dict[Name, Sha256] = Field(min_length=1, max_length=100)
    """The SHA-256 of each handler's source, by a name such as `grader/sql`."""


class ConnectionView(Record):
    """A process that serves handlers."""

    id: str
    """Ask for calls with this."""
    object: Literal["connection"] = "connection"
    """The kind of object."""


class CallsRequest(Section):
    """A request for more calls."""

    received: list[Name] = Field([], max_length=10_000)
    """The `batches` of the last response. A batch is sent again until it is confirmed here."""
    trying: list[Name] = Field([], max_length=10_000)
    """The ids of the trials that the process is running, which are then not sent again."""
    wait: bool = True
    """Wait up to two seconds if there is nothing to do."""


class HandlerTrial(Record):
    """The calls that try one handler before one job queues."""

    id: str
    """Post all the results together, with this as `trial`."""
    calls: list[TrialCall]
    """The calls."""


class CallsView(Record):
    """The work for a process that serves handlers."""

    calls: list[Call]
    """The calls of running jobs."""
    batches: list[str]
    """The batches that those calls came in. Confirm them in the next request."""
    trials: list[HandlerTrial]
    """The trials of jobs that have not queued yet."""
    is_finished: bool
    """Whether all the connection's jobs have ended."""


class CallResult(Section):
    """What came of a call."""

    id: Name
    """The call's id."""
    result: Any = None
    """What the method returned."""
    error: str | None = Field(None, min_length=1, max_length=2000, pattern=r"^[^\x00]*$")
    """Why it returned nothing, as a sentence for the job's error."""
    timed_out: bool = False
    """Whether that error is the call's time limit."""


class ResultsRequest(Section):
    """The results of some calls. Posting one twice does no harm."""

    results: list[CallResult] = Field([], max_length=10_000)
    """The results, in any order."""
    trial: Name | None = None
    """The id of the trial that they are all the results of, if they are."""
