"""Sends episodes' calls to their environment, and turns its failures into errors of the job."""

import uuid
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, Protocol

from core.data.template import RowError
from core.engine.ranks import Ranks
from core.episodes.episode import Episode
from core.graders.answer import Answer, GraderFault
from core.graders.failures import GradingError
from core.spec.environment import ENVIRONMENT_LABEL, EnvironmentSpec
from core.spec.job import JobSpec
from core.workspace.calling import failing_together

Json = dict[str, Any]
# The environment's process keeps an episode's time limit. It has hung if it takes this much longer.
GRACE_SECONDS = 30.0


class Connection(Protocol):
    """Reaches the process in which an environment runs."""

    def submit(self, method: str, call: Json) -> Future[Any]:
        """Starts a call. The future raises GraderFault if the environment fails."""

    def forget(self, episode: str) -> None:
        """Notes that the episode has no more calls."""

    def close(self) -> None: ...


def opening_call(spec: JobSpec, row: Answer, seed: int) -> Json:
    """Returns the payload of an episode's `reset`."""
    assert spec.environment and spec.sampling
    is_judged_by_it = spec.best_metric == f"reward/{ENVIRONMENT_LABEL}"
    return {
        "episode": uuid.uuid4().hex,
        "seconds": spec.environment.max_seconds,
        "row": row.columns,
        "seed": seed,
        "args": spec.environment.args,
        "tools": [tool["function"]["name"] for tool in row.tools],
        "needs_rewards": is_judged_by_it or not spec.sampling.graders,
    }


@contextmanager
def blaming(environment: EnvironmentSpec, what: str, code: str) -> Iterator[None]:
    """Turns a fault of the environment into an error that names it."""
    try:
        yield
    except (GraderFault, RowError) as fault:
        message = f"The environment '{environment.label}' {what}. " + str(fault)
        raise GradingError(message, code=code, param="algorithm.environment") from fault


class EnvironmentCalls:
    """The calls of the episodes that are being played.

    The ranks of a sharded model, given as `lockstep`, all play every episode. Only the first calls
    the environment, and it hands the results to the others.
    """

    def __init__(self, spec: JobSpec, connection: Connection, lockstep: Ranks) -> None:
        assert spec.environment
        self._spec, self._environment = spec, spec.environment
        self._connection, self._lockstep = connection, lockstep
        self._ids: dict[Episode, str] = {}
        self._pending: dict[Episode, Future[Any]] = {}
        self._closing: dict[Episode, Future[Any]] = {}

    def send(self, episode: Episode) -> None:
        if not self._lockstep.is_first:
            return
        method, call = episode.call
        if method == "reset":
            call = opening_call(self._spec, episode.row, **call)
            self._ids[episode] = call["episode"]
        call = call | {"episode": self._ids[episode], "seconds": episode.seconds_left}
        self._pending[episode] = self._connection.submit(method, call)

    def unfinished(self, episodes: Iterable[Episode]) -> list[Future[Any]]:
        """Returns the calls that have no result yet. Ranks in lockstep must all take the same
        path, so for them there are none, and `results` waits instead."""
        if self._lockstep.count > 1:
            return []
        futures = (self._pending.get(episode) for episode in episodes)
        return [future for future in futures if future and not future.done()]

    def results(self, episodes: list[Episode]) -> list[Json]:
        found = []
        with failing_together(self._lockstep):
            for episode in episodes if self._lockstep.is_first else []:
                with self.blaming(episode):
                    found.append(self._pending.pop(episode).result())
        return self._lockstep.gather(found)

    def close(self, episode: Episode) -> None:
        """Has the environment close an episode that a limit ended. It closes the others itself."""
        if (name := self._ids.pop(episode, None)) is None:
            return
        if episode.is_open or episode in self._pending:
            call = {"episode": name, "seconds": self._environment.max_seconds}
            self._closing[episode] = self._connection.submit("close", call)
        self._connection.forget(name)

    def close_all(self) -> None:
        """Closes the episodes that a failure has left open, without waiting."""
        for episode in list(self._ids):
            self.close(episode)

    def wait_until_closed(self) -> None:
        with failing_together(self._lockstep):
            for episode, future in self._closing.items():
                with self.blaming(episode):
                    future.result()

    def blaming(self, episode: Episode) -> Any:
        what = f"failed on line {episode.row.line}"
        return blaming(self._environment, what, "environment_failed")
