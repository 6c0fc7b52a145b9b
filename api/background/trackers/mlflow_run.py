"""Logs a job to MLflow. The run is found by a tag, so a killed process never creates a second."""

import os
import re
import time
from typing import Any
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from api.background.trackers.run import Run
from api.background.trackers.summary import flatten
from core.protocol.trackers import Close, Open, Point, Position
from core.spec.trackers import Mlflow

_ENDINGS = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
_LONGEST_VALUE = 6000


class MlflowRun(Run):
    def __init__(self, job: Open) -> None:
        assert isinstance(job.tracker, Mlflow)
        self._client = MlflowClient()
        named = job.tracker.experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "tunery")
        experiment = self._experiment(named)
        found = self._client.search_runs([experiment], f"tags.`tunery.job_id` = '{job.job_id}'")
        tags = {_key(name): value for name, value in job.tracker.tags.items()}
        tags |= {"tunery.job_id": job.job_id, "mlflow.user": job.owner}
        run = found[0] if found else self._client.create_run(experiment, None, tags, job.name)
        self._id, self.position = run.info.run_id, job.position if found else Position()
        # Part or all of a batch may have arrived unacknowledged. Do not log those steps twice.
        self._last_steps = {metric.key: metric.step for metric in run.to_proto().data.metrics}
        self._locate(experiment)
        self._client.update_run(self._id, "RUNNING")
        self._describe(job.spec, run.data.params)
        for name in run.data.tags:
            if name.startswith("error."):  # from before a retry
                self._client.delete_tag(self._id, name)

    def _experiment(self, name: str) -> str:
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:  # another job may just have made it
            if found := self._client.get_experiment_by_name(name):
                return found.experiment_id
            raise

    def _locate(self, experiment: str) -> None:
        uri = urlsplit(self._client.tracking_uri)
        if uri.scheme in ("http", "https"):
            server = f"{uri.scheme}://{uri.netloc.rpartition('@')[2]}{uri.path.rstrip('/')}"
            self.url = f"{server}/#/experiments/{experiment}/runs/{self._id}"
        elif uri.scheme in ("", "file", "sqlite"):
            self.path = uri.path.removeprefix("/" if uri.scheme == "sqlite" else "")

    def _describe(self, spec: dict[str, Any], stored: dict[str, str]) -> None:
        """Logs the spec as parameters, and values that have changed since as `changed.*` tags.

        MLflow's parameters cannot change, but a spec does after the job runs out of memory.
        """
        given = {_key(name): str(value)[:_LONGEST_VALUE] for name, value in flatten(spec).items()}
        params = [Param(name, value) for name, value in given.items() if name not in stored]
        changed = {f"changed.{k}": v for k, v in given.items() if stored.get(k, v) != v}
        tags = [RunTag(_key(k), v) for k, v in (changed | {"status": "running"}).items()]
        self._client.log_batch(self._id, params=params, tags=tags)

    def log(self, points: list[Point]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            Metric(_key(name), value, now, point.step)
            for point in points
            for name, value in point.numbers.items()
            if point.step > self._last_steps.get(_key(name), -1)
        ]
        self._client.log_batch(self._id, metrics)

    def close(self, ending: Close) -> None:
        texts = {name: value for name, value in ending.summary.items() if isinstance(value, str)}
        figures = {name: value for name, value in ending.summary.items() if name not in texts}
        self.log([Point(series="training", step=self.position.training, values=figures)])
        tags = [RunTag(_key(name), text[:_LONGEST_VALUE]) for name, text in texts.items()]
        self._client.log_batch(self._id, tags=tags)
        if ending.status in _ENDINGS:
            self._client.set_terminated(self._id, _ENDINGS[ending.status])
        else:
            self._client.update_run(self._id, "SCHEDULED")


def _key(name: str) -> str:
    """Returns a name that MLflow accepts.

    Slashes become dots, because its file store cannot hold both `reward` and `reward/exact`.
    """
    return re.sub(r"[^\w.\- ]|^\.", "_", name.replace("/", "."))[:250]
