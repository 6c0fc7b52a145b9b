"""Rewrites the service's messages for the command line: routes as commands, settings as flags."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

from tunery.commands.flags import FLAGS

_KEYWORDS = ("null", "true", "false")
# The command for each route that a message may name. Routes are public, and sentences may change.
_COMMANDS = {
    r"GET /v1/(jobs|files|plans)": r"`tunery \1`",
    r"GET /v1/aliases": "`tunery alias list`",
    r"GET /v1/aliases/\{name\}/history": "`tunery alias history NAME`",
    r"GET /v1/(users|workers|keys)": r"`tunery \1 list`",
    r"GET /v1/jobs/\{id\}/checkpoints": "`tunery show JOB`",
    r"POST /v1/files": "`tunery files upload` or a local file",
    r"POST /v1/jobs/\{id\}/retry": "`tunery retry JOB`",
    r"PATCH /v1/jobs/\{id\}": "`tunery retry JOB --time-limit SECONDS`",
}


def as_commands(message: str, job_id: str = "JOB") -> str:
    """Returns the message with each route that it names written as the command that calls it."""
    for route, command in _COMMANDS.items():
        message = re.sub(rf"{route}(?![\w/])", command.replace("JOB", job_id), message)
    return message


def with_flags(message: str, fixes: Iterable[Mapping[str, Any]]) -> str:
    """Returns the message with each setting that it proposes written as the flag that makes it."""
    for fix in fixes:
        if fix["quote"]:
            flags = as_flags(fix["field"], fix["value"])
            message = message.replace(f"set {fix['quote']}", f"give {flags}")
            message = message.replace(f"Set {fix['quote']}", f"Give {flags}")
            message = message.replace(fix["quote"], flags)
    return message


def as_flags(field: str, value: Any) -> str:
    """Returns the flags that give a field this value, quoted for a shell."""
    if (field, value) == ("lora", None):
        return "--full"
    if isinstance(value, dict) and value and all(map(str.isidentifier, value)):
        return " ".join(as_flags(f"{field}.{key}", each) for key, each in value.items())
    flag = next((name for name, (its_field, *_) in FLAGS.items() if its_field == field), "")
    is_word = isinstance(value, str) and value.isidentifier() and value.lower() not in _KEYWORDS
    is_taken_whole = flag.endswith("_column") and isinstance(value, str)
    text = value if is_word or is_taken_whole else json.dumps(value, ensure_ascii=False)
    if flag and value is not None:
        return f"--{flag.replace('_', '-')} {shlex.quote(text)}"
    return f"--set {shlex.quote(f'{field}={text}')}"
