"""Turns what a user types for a job, a model or a file into the id that the service needs."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunery.errors import NotFoundError, TuneryError
from tunery.local_paths import model_name

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.types import Alias

_WHOLE_ID = re.compile(r"(job|ckpt|file|sweep)-[0-9a-f]{24}|sweep-[0-9a-f]{12}")
_PREFIX = re.compile(r"(job|ckpt|file|sweep)-[0-9a-f]{2,23}")
_DIGITS = re.compile(r"[0-9a-f]{4,24}")  # of a job's id, without `job-`
_ALIAS = re.compile(r"(?!job-|ckpt-)[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_LISTS = {"job": "/jobs", "ckpt": "/models", "file": "/files", "sweep": "/sweeps"}
_MOST_SHOWN = 5
# The fields of a spec whose values may be ids of jobs or checkpoints, wherever they stand.
_ID_FIELDS = ("model", "baseline", "teacher", "predictions")


class Names:
    """Expands names. It connects to the service only for a name that needs it."""

    def __init__(self, connect: "Callable[[], Client]") -> None:
        self._connect = connect

    def expand(self, metavar: str | None, given: Any) -> Any:
        """Expands a command's argument by what its help calls it, such as JOB or MODEL."""
        if isinstance(given, list):
            return [self.expand(metavar, each) for each in given]
        ways = {
            **dict.fromkeys(["JOB", "JOB|FILE"], self.job),
            **dict.fromkeys(["DATA", "FILE"], self.data),
            "MODEL": self.model,
            "SWEEP": self._by_prefix,
        }
        return ways[metavar](given) if isinstance(given, str) and metavar in ways else given

    def job(self, name: str) -> str:
        """Returns a job's id. The alias of a checkpoint stays, or its step would be lost."""
        if alias := self._alias(name):
            return alias.job_id if alias.step is None else name
        return self._by_digits(name) if _DIGITS.fullmatch(name) else self._by_prefix(name)

    def whole_job(self, name: str) -> str:
        """Returns a job's id, also for the alias of one of its checkpoints."""
        alias = self._alias(name)
        return alias.job_id if alias else self.job(name)

    def model(self, name: str) -> str:
        """Returns a model's name. An alias stays, so that the service records it on the job."""
        if model_name(name, Path.cwd()) != name:
            if alias := self._alias(name):
                raise TuneryError(
                    f"'{name}' is both an alias and a folder here. For the folder write ./{name}, "
                    f"and for the alias {alias.model}.",
                    code="ambiguous_name",
                )
            return name
        if _DIGITS.fullmatch(name) and not self._alias(name):
            return self._by_digits(name)
        return self._by_prefix(name)

    def data(self, name: str) -> str:
        if name.startswith("predictions:"):
            return f"predictions:{self.job(name.removeprefix('predictions:'))}"
        is_upload = name.startswith("file-") and _PREFIX.fullmatch(name) and not Path(name).exists()
        return self._by_prefix(name) if is_upload else name

    def in_spec(self, part: Any, field: str = "") -> Any:
        """Returns a copy of a spec with whole ids in place of prefixes."""
        if isinstance(part, dict) and field != "metadata":
            return {key: self.in_spec(value, key) for key, value in part.items()}
        if isinstance(part, list):
            return [self.in_spec(each) for each in part]
        return self._by_prefix(part) if field in _ID_FIELDS and isinstance(part, str) else part

    def _alias(self, name: str) -> "Alias | None":
        if _ALIAS.fullmatch(name) and not (_WHOLE_ID.fullmatch(name) or _PREFIX.fullmatch(name)):
            with suppress(NotFoundError):
                return self._connect().alias(name)
        return None

    def _by_digits(self, digits: str) -> str:
        return self._by_prefix(f"job-{digits}")

    def _by_prefix(self, name: str) -> str:
        """Returns the one id that starts so. With none, the service will refuse the name."""
        if _WHOLE_ID.fullmatch(name) or not _PREFIX.fullmatch(name):
            return name
        found = list(islice(self._starting_with(name), _MOST_SHOWN + 1))
        if len(found) > 1:
            shown = ", ".join(found[:_MOST_SHOWN]) + ", …" * (len(found) > _MOST_SHOWN)
            message = f"'{name}' is ambiguous: it starts {shown}. Give more of the id."
            raise TuneryError(message, code="ambiguous_name")
        return found[0] if found else name

    def _starting_with(self, prefix: str) -> Iterator[str]:
        kind = prefix.partition("-")[0]
        search, limit = prefix if kind == "job" else None, 10_000 if kind == "ckpt" else None
        items = self._connect().pages(_LISTS[kind], search=search, limit=limit)
        return (item["id"] for item in items if item["id"].startswith(prefix))
