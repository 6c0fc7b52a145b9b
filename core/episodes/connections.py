"""Connects a job to its environment: an operator's plug-in, or one in the user's own process."""

from concurrent.futures import Future
from typing import Any

from core.episodes.calls import GRACE_SECONDS, Connection, Json, blaming
from core.episodes.plugin_process import PluginProcess
from core.protocol.grading import code_hash_note
from core.protocol.tasks import Reporter
from core.spec.environment import EnvironmentSpec
from core.workspace.calling import client_channel
from core.workspace.job import Job


def handler_name(environment: EnvironmentSpec) -> str:
    return f"environment/{environment.label}"


def connect(job: Job, report: Reporter) -> Connection:
    environment = job.spec.environment
    assert environment
    if environment.type == "client":
        return _ClientConnection(job, environment)
    with blaming(environment, "cannot be used", "invalid_environment"):
        process = PluginProcess(environment, job.task.access)
    report(code_hash_note(handler_name(environment), process.sha256))
    return process


class _ClientConnection:
    """Sends all of an episode's calls to the same process of the user's."""

    def __init__(self, job: Job, environment: EnvironmentSpec) -> None:
        self._channel, self._environment = client_channel(job), environment

    def submit(self, method: str, call: Json) -> Future[Any]:
        return self._channel.submit(
            handler_name(self._environment),
            method,
            call,
            session=call["episode"],
            timeout_seconds=call["seconds"] + GRACE_SECONDS,
            concurrency=self._environment.concurrency,
        )

    def forget(self, episode: str) -> None:
        self._channel.end_session(episode)

    def close(self) -> None:
        """Does nothing, since the job's graders share the channel."""
