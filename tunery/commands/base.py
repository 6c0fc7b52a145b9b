"""What all commands share: --json, the client, and how an error ends them."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, NoReturn, TextIO

import typer

from tunery.commands import output, streams
from tunery.commands.naming import Names
from tunery.commands.wording import as_commands, with_flags
from tunery.errors import JobCancelled, JobFailed, TuneryError, WaitTimeout

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.types import Job

Command = Callable[..., None]
REFUSED, USAGE, FAILED, CANCELLED, TIMED_OUT, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 4, 5, 130, 141
Json = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
JobId = Annotated[str, typer.Argument(metavar="JOB", help="A job's id, its start, or an alias.")]
JobIds = Annotated[
    list[str], typer.Argument(metavar="JOB", help="Jobs or sweeps, by id, its start, or alias.")
]


class UsageError(TuneryError):
    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, code="usage", param=param)


class Interrupted(TuneryError):
    def __init__(self, message: str = "Interrupted.") -> None:
        super().__init__(message, code="interrupted")


_EXIT_CODES = {
    UsageError: USAGE,
    JobFailed: FAILED,
    JobCancelled: CANCELLED,
    WaitTimeout: TIMED_OUT,
    Interrupted: INTERRUPTED,
}


def group(help: str, **settings: Any) -> typer.Typer:
    settings = {"no_args_is_help": True} | settings
    return typer.Typer(help=help, add_completion=False, rich_markup_mode=None, **settings)


def command(function: Command) -> Command:
    """Adds --json to a command, and turns expected errors into a message and an exit code.

    It also expands the aliases and id prefixes among the command's arguments.
    """

    @functools.wraps(function)
    def run(*, as_json: bool, **arguments: Any) -> None:
        output.is_json |= as_json
        try:
            function(**_expanded(function, arguments))
        except TuneryError as error:
            fail(error)
        except KeyboardInterrupt:
            fail(Interrupted())
        except OSError as error:
            if streams.is_closed_pipe(error):
                _leave_quietly()
            place = f"{error.filename}: " if error.filename else ""
            fail(TuneryError(f"{place}{error.strerror or error}.", code="os_error"))

    return with_options(run, {"as_json": Json}, default=False)


def _expanded(function: Command, arguments: dict[str, Any]) -> dict[str, Any]:
    names = Names(functools.cache(connect))
    metavars = {
        name: getattr(details, "metavar", None)
        for name, annotation in function.__annotations__.items()
        for details in getattr(annotation, "__metadata__", ())
    }
    return {name: names.expand(metavars.get(name), given) for name, given in arguments.items()}


def with_options(function: Command, options: dict[str, Any], default: object) -> Command:
    """Adds options to a command by changing its signature, which is where Typer reads them."""
    own = inspect.signature(function).parameters.values()
    parameters = [each for each in own if each.kind != each.VAR_KEYWORD] + [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, kind in options.items()
    ]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    function.__annotations__ = {each.name: each.annotation for each in parameters}
    return function


def fail(error: TuneryError) -> NoReturn:
    with _tolerating_write_errors(sys.stdout):
        emit_error(error)
    with _tolerating_write_errors(sys.stderr):
        message = with_flags(as_commands(error.message), error.fixes)
        if error.param == "overwrite":
            message += " The flag for that is --overwrite."
        output.complain(message, is_fault=exit_code(error) < CANCELLED)
    sys.exit(exit_code(error))


@contextmanager
def _tolerating_write_errors(stream: TextIO) -> Iterator[None]:
    """Tolerates a failed write of an error, so that a full disk does not change the exit code.

    The error can then still reach the other stream.
    """
    try:
        yield
        stream.flush()
    except OSError as error:
        if streams.is_closed_pipe(error):
            _leave_quietly()
        _discard(stream)


def emit_error(error: TuneryError) -> None:
    fields = {name: getattr(error, name) for name in ("message", "code", "param", "status")}
    output.emit({"error": fields | ({"fixes": error.fixes} if error.fixes else {})})


def exit_code(error: TuneryError) -> int:
    return _EXIT_CODES.get(type(error), REFUSED)


def _leave_quietly() -> NoReturn:
    _discard(sys.stdout)
    _discard(sys.stderr)
    sys.exit(PIPE_CLOSED)


def _discard(stream: TextIO) -> None:
    """Points a stream at /dev/null, or Python would report an error when it flushes it at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def connect(url: str | None = None, key: str | None = None, **options: Any) -> "Client":
    import logging

    from tunery.client import Client

    class Remarks(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            output.remark(record.getMessage())

    logging.getLogger("tunery.client").handlers = [Remarks()]
    return Client(url, key, **options)


def is_sweep_id(name: str) -> bool:
    return re.fullmatch(r"sweep-[0-9a-f]+", name) is not None


def is_run_by_service(name: str) -> bool:
    """Returns whether an id names a `tunery tune` sweep, not a label made by `--set a=1,2`."""
    return re.fullmatch(r"sweep-[0-9a-f]{24}", name) is not None


def find_jobs(client: "Client", ids: Iterable[str]) -> "list[Job]":
    """Returns the jobs with these ids. A sweep's id stands for its jobs, oldest first.

    It raises for any unknown id, so a command fails before it has acted on any.
    """
    found: dict[str, Job] = {}
    for name in ids:
        jobs = [*client.jobs(metadata={"sweep": name})] if is_sweep_id(name) else [client.job(name)]
        if not jobs:
            raise TuneryError(f"There is no sweep '{name}'.", code="not_found")
        found |= {job.id: job for job in reversed(jobs)}
    return list(found.values())


def is_one_job(ids: list[str]) -> bool:
    """Returns whether the ids ask for a single job.

    It looks at the ids and not at the jobs found, so a script can predict the shape of the JSON.
    """
    return len(ids) == 1 and not is_sweep_id(ids[0])
