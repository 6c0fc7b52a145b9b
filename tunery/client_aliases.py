"""The client's methods for aliases."""

from collections.abc import Iterator

from tunery.client_base import BaseClient
from tunery.errors import ConflictError, NotFoundError
from tunery.transport import route
from tunery.types import Alias, AliasVersion, Checkpoint, Job


class AliasMethods(BaseClient):
    def set_alias(self, name: str, model: Job | Checkpoint | str) -> Alias:
        """Creates an alias, or points it at another job or checkpoint."""
        body = {"model": model if isinstance(model, str) else model.id}
        return Alias(**self._transport.call("PUT", route("aliases", name), json=body))

    def alias(self, name: str) -> Alias:
        return Alias(**self.request("GET", route("aliases", name)))

    def aliases(self, job: Job | str | None = None) -> Iterator[Alias]:
        """Lists aliases by name: all that the caller can see, or those of one job."""
        job_id = None if job is None else self._pinned(job)[0]
        return (Alias(**item) for item in self.pages("/aliases", job_id=job_id))

    def alias_history(self, name: str) -> Iterator[AliasVersion]:
        """Lists what an alias has pointed at, newest first."""
        return (AliasVersion(**item) for item in self.pages(route("aliases", name, "history")))

    def rollback_alias(self, name: str, version: int | None = None) -> Alias:
        """Points an alias at an earlier version's model. Without `version`, each call goes one
        model further back."""
        before, path = self.alias(name), route("aliases", name, "rollback")
        return self._transport.once(
            lambda: Alias(**self._transport.send("POST", path, json={"version": version})),
            lambda: now if (now := self.alias(name)).version != before.version else None,
        )

    def delete_alias(self, name: str) -> None:
        """Deletes an alias and its history. Its job or checkpoint stays."""
        self._delete(route("aliases", name))

    def _pinned(self, job: Job | str, artifact: str | None = None) -> tuple[str, str | None]:
        """Returns the id of a job that may be given by an alias, and the artifact that is meant.

        A method that sends several requests calls this first, since the alias may move between
        them. The alias of a checkpoint means that checkpoint.
        """
        if isinstance(job, Job) or job.startswith("job-"):
            return job.id if isinstance(job, Job) else job, artifact
        try:
            alias = self.alias(job)
        except NotFoundError:
            return job, artifact  # the next request reports that there is no such job
        if alias.step is None:
            return alias.job_id, artifact
        if artifact not in (None, only := f"checkpoint-{alias.step}"):
            raise ConflictError(
                f"{job} points at {only} of {alias.job_id}, and has no '{artifact}'. Merge the "
                "alias to get a whole model, or name the job by its id.",
                code="conflict",
            )
        return alias.job_id, only
