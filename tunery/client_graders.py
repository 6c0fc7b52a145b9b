"""The client's methods that run a job's graders in this process."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from typing import Any

from tunery.client_base import POLL_SECONDS
from tunery.client_sweeps import SweepMethods
from tunery.environments import Environment, environment_handler
from tunery.errors import TuneryError
from tunery.handler_server import HandlerServer
from tunery.handlers import Handler, grader_handler
from tunery.transport import route
from tunery.types import Job, Sweep

Served = Job | Sweep | str | Sequence[Job | str]


class GraderMethods(SweepMethods):
    def serve_graders(
        self,
        job: Served,
        graders: Mapping[str, Callable[..., Any]] | None = None,
        *,
        environments: Mapping[str, Environment] | None = None,
    ) -> Any:
        """Runs the functions that a job's `client` graders name, and returns the job when it ends.

        Each function gets a `tunery.Answer`, returns a finite number, and may be async. Many calls
        run at once. If this process ends first, the job waits until another serves it.

        `environments` serves a job's `client` environment: a class, or a list of functions.

        It also serves a sweep or a list of jobs, and then returns the sweep or the list. It does
        not raise if a job fails: `wait` does that.
        """
        handlers = [grader_handler(name, function) for name, function in (graders or {}).items()]
        handlers += [environment_handler(*named) for named in (environments or {}).items()]
        return self.serve_handlers(job, handlers)

    def serve_handlers(self, job: Served, handlers: Sequence[Handler]) -> Any:
        """Serves any handlers, in the way that `serve_graders` serves graders."""
        if isinstance(job, str) and job.startswith("sweep-"):
            job = self.sweep(job)
        if isinstance(job, Sweep):
            self._serve([trial.id for trial in job.trials], handlers)
            while (sweep := self.sweep(job)).status == "running":  # it ends just after its jobs
                time.sleep(POLL_SECONDS)
            return sweep
        is_one = isinstance(job, Job | str)
        jobs = [job] if isinstance(job, Job | str) else job
        ids = [
            each.id if isinstance(each, Job) else self.request("GET", route("jobs", each))["id"]
            for each in jobs
        ]
        self._serve(ids, handlers)
        ended = [Job(**self.request("GET", route("jobs", job_id))) for job_id in ids]
        return ended[0] if is_one else ended

    def handler_server(self, job_ids: Sequence[str], handlers: Sequence[Handler]) -> HandlerServer:
        """Returns a context manager that serves handlers in the background."""
        if not handlers:
            raise TuneryError(
                "Give at least one grader or environment.", code="invalid_value", param="graders"
            )
        return HandlerServer(self._transport, list(job_ids), list(handlers))

    def _serve(self, job_ids: list[str], handlers: Sequence[Handler]) -> None:
        with self.handler_server(job_ids, handlers) as server:
            while not server.ended.done():  # on Windows, Ctrl-C cannot end a wait without a limit
                wait([server.ended], POLL_SECONDS)
            server.ended.result()
