"""The Python client."""

import codecs
import json
import math
import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from tunery import downloads
from tunery.client_aliases import AliasMethods
from tunery.client_base import POLL_SECONDS, Spec, idempotency_header
from tunery.client_box import BoxMethods
from tunery.client_graders import GraderMethods
from tunery.client_predictions import PredictionMethods
from tunery.errors import (
    APIError,
    JobCancelled,
    JobFailed,
    NotFoundError,
    TuneryError,
    Unreachable,
    WaitTimeout,
)
from tunery.transport import (
    FIRST_CONTACT_SECONDS,
    UNHURRIED,
    Outage,
    api_error,
    route,
    sent_events,
    waiting_until,
)
from tunery.types import (
    Artifact,
    ChatCompletion,
    ChatPiece,
    Checkpoint,
    Event,
    Job,
    Metric,
    Plan,
    PlanEntry,
    QueueEntry,
    Report,
)
from tunery.uploads import OnProgress

Source = str | os.PathLike[str] | Mapping[str, Any]
Messages = str | Sequence[Mapping[str, Any]]


class Client(AliasMethods, GraderMethods, PredictionMethods, BoxMethods):
    """A client of a Tunery service. Any method that takes a job also takes its id or alias.

    `url` and `api_key` default to TUNERY_URL and TUNERY_API_KEY, then to what `tunery login` has
    stored, then to the service on this box. `timeout` is the longest silence within one request.
    Once the service has been reached, requests are retried through an outage of up to
    `retry_seconds`.
    """

    def plan(self, spec: Spec) -> Plan:
        """Returns what a job would train on. It uploads local data files, but queues nothing."""
        answer = self._transport.call(
            "POST", "/plans", json=self._uploaded(spec), timeout=UNHURRIED
        )
        try:
            while answer["status"] != "succeeded":
                time.sleep(POLL_SECONDS)
                answer = self.request("GET", route("plans", answer["id"]))
        except KeyboardInterrupt:
            with suppress(TuneryError):
                self._transport.send("POST", route("plans", answer["id"], "cancel"))
            raise
        return Plan(**answer)

    def plans(self, *, unfinished: bool = False) -> Iterator[PlanEntry]:
        """Lists the last day's requests for plans, and jobs' unfinished plans, newest first."""
        return (PlanEntry(**item) for item in self.pages("/plans", unfinished=unfinished))

    def cancel_plan(self, plan_id: str) -> PlanEntry:
        """Ends a plan that waits or runs, and frees its worker."""
        return PlanEntry(**self._transport.call("POST", route("plans", plan_id, "cancel")))

    def submit(self, spec: Spec, *, idempotency_key: str | None = None) -> Job:
        """Uploads local data files and submits a job.

        Retries never create a second job. With your own `idempotency_key`, neither does running the
        program again.
        """
        headers = idempotency_header(idempotency_key)
        spec = self._uploaded(spec)
        return Job(**self._transport.call("POST", "/jobs", json=spec, headers=headers))

    def predict(self, model: Job | str, data: Source, **fields: Any) -> Job:
        """Queues a job in which the model answers every row of `data`.

        `fields` are more of the spec, such as `evaluation={"temperature": 1}`. `data` is a source,
        or a whole `data` section with the source as its `eval`. A job or a checkpoint is asked
        with its own column mapping, prompt template and system prompt."""
        return self.submit(
            {"model": _id(model), "algorithm": "predict", "data": _section(data)} | fields
        )

    def evaluate(
        self,
        model: Job | str,
        data: Source | None = None,
        *,
        baseline: Job | str | None = None,
        **fields: Any,
    ) -> Job:
        """Queues a job that compares the model with a baseline. `data` and `fields` are as for
        `predict`. Without `data`, a job's own evaluation is repeated on its held-out rows."""
        if data is None:
            if baseline:
                raise TuneryError("To name a baseline, give data too.", code="invalid_value")
            request = {"json": fields, "headers": idempotency_header(None)}
            return Job(**self._transport.call("POST", _of(model, "evaluate"), **request))
        algorithm = {"name": "evaluate", "baseline": baseline and _id(baseline)}
        section = {"inherit": True} | _section(data)
        return self.submit({"model": _id(model), "algorithm": algorithm, "data": section} | fields)

    def job(self, job: Job | str) -> Job:
        return Job(**self.request("GET", _of(job)))

    def jobs(
        self,
        *,
        status: str | Sequence[str] = (),
        owner: str | None = None,
        name: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Iterator[Job]:
        """Lists jobs, newest first. Pages are fetched as they are needed."""
        labels = {f"metadata[{key}]": value for key, value in (metadata or {}).items()}
        items = self.pages("/jobs", status=status, owner=owner, name=name, **labels)
        return (Job(**item) for item in items)

    def watch(self, job: Job | str, *, timeout: float | None = None) -> Iterator[Job]:
        """Yields the job twice a second, until it has ended."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with waiting_until(max(deadline, time.monotonic() + FIRST_CONTACT_SECONDS), job):
            now = self.job(job)
        yield now
        while not now.has_ended:
            if (left := deadline - time.monotonic()) <= 0:
                raise WaitTimeout(now)
            time.sleep(min(POLL_SECONDS, left))
            with waiting_until(deadline, now):
                now = self.job(now)
            yield now

    def wait(self, job: Job | str, *, timeout: float | None = None) -> Job:
        """Returns the job once it has succeeded, or raises JobFailed, JobCancelled or WaitTimeout.
        A paused job has not ended: the wait goes on until someone resumes or cancels it."""
        [last] = deque(self.watch(job, timeout=timeout), maxlen=1)
        if last.status != "succeeded":
            raise JobFailed(last) if last.status == "failed" else JobCancelled(last)
        return last

    def events(
        self, job: Job | str, *, after: str | None = None, follow: bool = False
    ) -> Iterator[Event]:
        """Lists a job's events, oldest first.

        With `follow`, it yields them as they happen until the job ends. A broken stream resumes
        after its last event, so each comes once.
        """
        job, _ = self._pinned(job)
        path, outage = _of(job, "events"), Outage(self._transport)
        while follow and not self.job(job).has_ended:
            headers = {"Accept": "text/event-stream"} | ({"Last-Event-ID": after} if after else {})
            try:
                with self._transport.open("GET", path, headers=headers) as answer:
                    outage.end()
                    for event in map(Event.model_validate_json, sent_events(answer)):
                        after = event.id
                        yield event
                time.sleep(0.1)  # a stopping API also closes its streams without an error
            except TuneryError as error:
                outage.sit_out(error)
        yield from (Event(**item) for item in self.pages(path, after=after, limit=1000))

    def metrics(self, job: Job | str, *, after: int = 0) -> list[Metric]:
        """Returns the metrics of each optimizer step after step `after`."""
        items = self.pages(_of(job, "metrics"), "step", after=after, limit=10_000)
        return [Metric(**item) for item in items]

    def logs(self, job: Job | str) -> str:
        """Returns what the job's processes have printed so far."""
        return self._log_from(job, 0).decode(errors="replace")

    def follow_logs(self, job: Job | str) -> Iterator[str]:
        """Yields the log from its start, in pieces, until the job ends."""
        decoder, size = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0
        for now in self.watch(job):
            more = self._log_from(now, size)
            size += len(more)
            if text := decoder.decode(more, final=now.has_ended):
                yield text

    def report(self, job: Job | str) -> Report:
        return Report(**self.request("GET", _of(job, "report")))

    def pause(self, job: Job | str) -> Job:
        """Pauses a job. Until it has saved a checkpoint, it stays `running` with `stopping` set."""
        return Job(**self._transport.call("POST", _of(job, "pause")))

    def cancel(self, job: Job | str) -> Job:
        return Job(**self._transport.call("POST", _of(job, "cancel")))

    def resume(self, job: Job | str) -> Job:
        def is_held(job: Job) -> bool:
            return job.status == "paused" or job.stopping == "pause"

        return self._control(job, "resume", lambda old, new: is_held(old) and not is_held(new))

    def retry(self, job: Job | str) -> Job:
        """Queues a failed or cancelled job again, from its last checkpoint."""

        def was_retried(old: Job, new: Job) -> bool:
            ends = [(each.status, each.attempts, each.finished_at) for each in (old, new)]
            return old.has_ended and ends[0] != ends[1]

        return self._control(job, "retry", was_retried)

    def change(self, job: Job | str, **changes: Any) -> Job:
        """Sets `name`, `priority`, `time_limit_seconds` or `shared`."""
        return Job(**self.request("PATCH", _of(job), json=changes))

    def delete(self, job: Job | str) -> None:
        """Deletes a job that has ended, with its checkpoints and artifacts."""
        self._delete(_of(job))

    def checkpoints(self, job: Job | str) -> list[Checkpoint]:
        return [Checkpoint(**item) for item in self.pages(_of(job, "checkpoints"))]

    def artifacts(self, job: Job | str) -> list[Artifact]:
        return [Artifact(**item) for item in self.pages(_of(job, "artifacts"), "name")]

    def artifact(self, job: Job | str, name: str | None = None) -> Artifact:
        """Returns one artifact: by default the first there is of merged, adapter, gguf and
        predictions."""
        job, name = self._pinned(job, name)
        made = {artifact.name: artifact for artifact in self.artifacts(job)}
        for wanted in [name] if name else ["merged", "adapter", "gguf", "predictions"]:
            if wanted in made:
                return made[wanted]
        now, lacks = self.job(job), f"artifact '{name}'" if name else "export"
        has = ", ".join(made) or "none"
        message = f"{now.id} ({now.status}) has no {lacks}. Its artifacts: {has}."
        raise NotFoundError(message, code="not_found")

    def download(
        self,
        job: Job | str,
        to: str | os.PathLike[str],
        *,
        artifact: str | None = None,
        overwrite: bool = False,
        on_progress: OnProgress | None = None,
    ) -> Path:
        """Downloads an artifact's files into a folder, and checks each by its SHA-256.

        Called again, it resumes where it stopped. It raises if a file there has other content,
        unless `overwrite` is set.
        """
        job, artifact = self._pinned(job, artifact)
        found = self.artifact(job, artifact)
        downloads.check_no_other_model(Path(to), found.files)
        base = _of(job, "artifacts", found.name)
        files = [
            downloads.Wanted(file.name, file.bytes, file.sha256, base + route(file.name))
            for file in found.files
        ]
        downloads.download(self._transport, files, Path(to), overwrite, on_progress)
        return Path(to)

    def chat(self, model: Job | str, messages: Messages, **settings: Any) -> ChatCompletion:
        """Returns a chat completion. `settings` are OpenAI's, such as `temperature`."""
        request = _chat_request(model, messages, settings)
        return ChatCompletion(**self._transport.call("POST", "/chat/completions", **request))

    def stream_chat(
        self, model: Job | str, messages: Messages, **settings: Any
    ) -> Iterator[ChatPiece]:
        """Yields a completion as it is generated. A broken stream raises, and is not retried."""
        request = _chat_request(model, messages, settings | {"stream": True})
        with ExitStack() as stack:
            ask = partial(self._transport.open, "POST", "/chat/completions", **request)
            for data in sent_events(self._transport.retrying(lambda: stack.enter_context(ask()))):
                if data == "[DONE]":
                    return
                if "error" in (chunk := json.loads(data)):
                    raise api_error(chunk["error"])
                for choice in chunk["choices"]:
                    delta = choice["delta"]
                    reasoning = delta.get("reasoning_content") or ""
                    yield ChatPiece(text=delta.get("content") or "", reasoning=reasoning, **choice)
        raise Unreachable("The answer broke off. Ask again.", was_sent=True)

    def queue(self) -> list[QueueEntry]:
        """Returns everyone's unfinished jobs."""
        return [QueueEntry(**item) for item in self.pages("/queue", limit=10_000)]

    def _control(self, job: Job | str, action: str, took_effect: Callable[[Job, Job], bool]) -> Job:
        before = self.job(job)
        return self._transport.once(
            lambda: Job(**self._transport.send("POST", _of(before, action))),
            lambda: now if took_effect(before, now := self.job(before)) else None,
        )

    def _log_from(self, job: Job | str, start: int) -> bytes:
        def read() -> bytes:
            headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
            with self._transport.open("GET", _of(job, "logs"), headers=headers) as answer:
                return answer.read()[0 if answer.status_code == 206 else start :]

        try:
            return self._transport.retrying(read)
        except APIError as error:
            if error.code != "invalid_range":
                raise
            return b""


def _id(job: Job | str) -> str:
    return job.id if isinstance(job, Job) else job


def _of(job: Job | str, *parts: str) -> str:
    return route("jobs", _id(job), *parts)


def _section(data: Source) -> dict[str, Any]:
    return dict(data) if isinstance(data, Mapping) and "eval" in data else {"eval": data}


def _chat_request(model: Job | str, messages: Messages, settings: Spec) -> dict[str, Any]:
    body = {
        "model": _id(model),
        "messages": [{"role": "user", "content": messages}]
        if isinstance(messages, str)
        else list(messages),
    }
    return {"json": body | dict(settings), "timeout": UNHURRIED}
