"""The flags --grader and --environment, which add to a spec and run the user's code here."""

import importlib.util
import json
import shlex
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunery.commands import output
from tunery.commands.base import Interrupted, UsageError
from tunery.errors import TuneryError, Unreachable, WaitTimeout

if TYPE_CHECKING:
    from concurrent.futures import Future

    from tunery.client import Client
    from tunery.handlers import Handler

_OWN = "NAME=FILE runs the file's function `grade` on this machine, and NAME=FILE:FUNCTION another."
Graders = Annotated[
    list[str] | None,
    typer.Option(
        "--grader",
        metavar="GRADER",
        help=f"{_OWN} Or a grader's type, such as exact, or a whole grader as JSON. Repeatable.",
    ),
]
OwnGraders = Annotated[
    list[str] | None, typer.Option("--grader", metavar="NAME=FILE", help=f"{_OWN} Repeatable.")
]
OwnEnvironment = Annotated[
    str | None,
    typer.Option(
        "--environment",
        metavar="NAME=FILE",
        help="Runs the file's class `Environment` or its list `TOOLS` on this machine, for "
        "multi-turn RL. NAME=FILE:OBJECT names another.",
    ),
]
_modules: dict[Path, Any] = {}


@dataclass
class LocalCode:
    """What a command's flags ask for: graders for the spec, and the code to serve for its jobs."""

    graders: list[Any] = field(default_factory=list)
    handlers: "list[Handler]" = field(default_factory=list)
    environment: dict[str, Any] | None = None  # as the spec names it
    flags: str = ""  # those that serve the same code again, each after a space

    def add(self, handler: "Handler", flag: str, text: str) -> None:
        if any(each.name == handler.name for each in self.handlers):
            raise UsageError(f"{flag} gives '{handler.name.partition('/')[2]}' twice.")
        self.handlers.append(handler)
        self.flags += f" {flag} {shlex.quote(text)}"


def local_code(
    graders: list[str] | None, environment: str | None = None, *, only_own: bool = False
) -> LocalCode:
    """Reads the values of --grader and --environment, and loads their files."""
    code = LocalCode()
    if environment is not None:
        from tunery.environments import environment_handler, environment_tools
        from tunery.environments.host import NAMES_IN_A_FILE

        name, found = load_named(environment, *NAMES_IN_A_FILE)
        code.add(environment_handler(name, found), "--environment", environment)
        code.environment = {"type": "client", "name": name, "tools": environment_tools(found)}
    for text in graders or []:
        if only_own or ("=" in text and not text.lstrip().startswith("{")):
            from tunery.handlers import grader_handler

            name, function = load_named(text, "grade")
            code.add(grader_handler(name, function), "--grader", text)
            code.graders.append({"type": "client", "name": name})
        else:
            code.graders.append(_built_in(text))
    return code


def _built_in(text: str) -> Any:
    if text.endswith(".py"):
        raise UsageError(f"Give your grader a name: --grader {Path(text).stem}={text}")
    if not text.lstrip().startswith("{"):
        return {"type": text}
    try:
        return json.loads(text)
    except ValueError as error:
        raise UsageError(f"--grader is not valid JSON: {error}.") from None


def load_named(text: str, *defaults: str) -> tuple[str, Any]:
    """Returns the name and the object that `NAME=FILE` or `NAME=FILE:OBJECT` gives.

    Without `OBJECT`, that is the first of `defaults` that the file has, or else what it calls
    `NAME`.
    """
    name, _, place = text.partition("=")
    if not (name and place):
        raise UsageError(f"Give NAME=FILE, such as sql=reward.py, not '{text}'.")
    file, _, asked = place.rpartition(":")
    if not (file and asked.isidentifier()):  # a path on Windows has a colon too
        file, asked = place, ""
    module = _module_of(Path(file).expanduser())
    for wanted in [asked] if asked else [*defaults, name]:
        if hasattr(module, wanted):
            return name, getattr(module, wanted)
    missing = asked or "` or `".join(defaults)
    raise UsageError(f"{file} has no `{missing}`. Define it, or name another: {name}={file}:OTHER")


def _module_of(path: Path) -> Any:
    """Runs a file once, so that all the functions that are taken from it share its state."""
    if not path.is_file():
        raise TuneryError(f"There is no file {path}.", code="unreadable_file")
    if (path := path.resolve()) not in _modules:
        name = f"tunery_local_{len(_modules)}"
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise UsageError(f"{path} is not a Python file. Its name must end in .py.")
        sys.path.append(str(path.parent))  # for its helpers; last, so that it hides no library
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            # Python's cache would hide an edit that keeps the size, within the same second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            own = error.__traceback__ and error.__traceback__.tb_next
            lines = "".join(traceback.format_exception(type(error), error, own)).rstrip()
            raise TuneryError(f"{path} cannot be loaded.\n{lines}", code="invalid_grader") from None
        _modules[path] = module
    return _modules[path]


def with_graders(client: "Client", spec: dict[str, Any], graders: list[Any]) -> dict[str, Any]:
    """Returns the spec with those graders added that it does not name already.

    They join the algorithm's graders if it takes any, and otherwise the report's.
    """
    algorithm = spec.get("algorithm")
    algorithm = {"name": algorithm} if isinstance(algorithm, str) else algorithm
    sections = [algorithm, _part(algorithm, "objective"), spec.get("evaluation")]
    named = [each for section in sections for each in _part(section, "graders") or []]
    own, new = _client_names(named), []
    for grader in graders:
        # A whole grader as JSON says more than NAME=FILE does, so it stands for both.
        has_more = any(each != grader and each.items() >= grader.items() for each in graders)
        if not any(name in own or has_more for name in _client_names([grader])):
            new.append(grader)
    if not new:
        return spec
    unserved = [name for name in own if name not in _client_names(graders)]
    if unserved and (added := _client_names(new)):
        raise UsageError(
            f"The spec's grader is called '{unserved[0]}', and --grader gives '{added[0]}'. Use "
            "the same name, or give both."
        )
    if _part(algorithm, "graders") or _takes_graders(client, _part(algorithm, "name")):
        key, section = "algorithm", algorithm
    else:
        key, section = "evaluation", spec.get("evaluation") or {}
    if not (isinstance(section, dict) and isinstance(section.get("graders") or [], list)):
        raise UsageError(f"--grader cannot be added, since {key}.graders is not a list.", key)
    return spec | {key: section | {"graders": [*(section.get("graders") or []), *new]}}


def with_environment(spec: dict[str, Any], environment: dict[str, Any] | None) -> dict[str, Any]:
    """Returns the spec with this environment. The spec's own settings for it stay."""
    if environment is None:
        return spec
    algorithm = spec.get("algorithm")
    algorithm = {"name": algorithm} if isinstance(algorithm, str) else algorithm
    if not isinstance(algorithm, dict):
        raise UsageError("--environment is for RL. Give --algorithm grpo too.", "algorithm")
    if objective := _part(algorithm, "objective"):
        inner = with_environment({"algorithm": objective}, environment)["algorithm"]
        return spec | {"algorithm": algorithm | {"objective": inner}}
    own = algorithm.get("environment") or {}
    merged = environment | own if isinstance(own, dict) else {}
    if any(merged.get(key) != environment[key] for key in ("type", "name")):
        raise UsageError(
            f"The spec names another environment than '{environment['name']}'. Give --environment "
            "the same name, or change the spec.",
            "algorithm.environment",
        )
    return spec | {"algorithm": algorithm | {"environment": merged}}


def _takes_graders(client: "Client", algorithm: Any) -> bool:
    """Returns whether the service's algorithm of this name has `graders` of its own."""
    if algorithm is None:
        return False
    schemas = client.request("GET", "/../openapi.json")["components"]["schemas"]
    sections = [each.get("properties", {}) for each in schemas.values()]
    return any("graders" in s and s.get("name", {}).get("const") == algorithm for s in sections)


def _client_names(graders: list[Any]) -> list[Any]:
    return [_part(each, "name") for each in graders if _part(each, "type") == "client"]


def _part(section: Any, key: str) -> Any:
    return section.get(key) if isinstance(section, dict) else None


@contextmanager
def serving(client: "Client", job_ids: list[str], code: LocalCode) -> Iterator[None]:
    """Serves the code for these jobs while the block follows them."""
    if not code.handlers:
        yield
        return

    def tell_of_error(ended: "Future[None]") -> None:
        if error := ended.exception():
            output.remark(f"This process has stopped running your code for the job. {error}")

    with client.handler_server(job_ids, code.handlers) as server:
        server.ended.add_done_callback(tell_of_error)
        output.remark("This process runs your code for the job, which waits if you stop it.")
        try:
            yield
        except (Interrupted, Unreachable, WaitTimeout) as error:
            error.message += code.flags  # the message ends with the command that watches again
            raise
