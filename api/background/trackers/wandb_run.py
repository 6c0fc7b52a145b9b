"""Logs a job to Weights & Biases. The run has the job's id, so every attempt resumes one run."""

import os
from pathlib import Path
from typing import get_args

import wandb

from api.background.trackers.run import Run
from core.protocol.trackers import Close, Open, Point, Position, Series
from core.spec.trackers import Wandb

_WAIT_SECONDS = 120
_POSITION = "tunery_position/"
# W&B must not record this process's machine, code or console: the job runs elsewhere.
_NOTHING_OF_THIS_PROCESS = {
    "console": "off",
    "disable_git": True,
    "save_code": False,
    "x_disable_machine_info": True,
    "x_disable_meta": True,
    "x_disable_stats": True,
    "x_save_requirements": False,
}


class WandbRun(Run):
    def __init__(self, job: Open) -> None:
        assert isinstance(job.tracker, Wandb)
        job.folder.mkdir(mode=0o700, exist_ok=True)
        waits = {"finish_timeout": _WAIT_SECONDS, "finish_timeout_raises": True}
        self._run = wandb.init(
            id=job.job_id,
            resume="allow",
            entity=job.tracker.entity,
            project=job.tracker.project or os.environ.get("WANDB_PROJECT", "tunery"),
            name=job.name,
            tags=job.tracker.tags or None,
            group=job.spec.get("metadata", {}).get("sweep"),
            config=job.spec | {"owner": job.owner},
            allow_val_change=True,
            dir=os.environ.get("WANDB_DIR", job.folder),
            settings=_NOTHING_OF_THIS_PROCESS | waits,
        )
        # Use our own step axis: W&B's may only rise, and step 0's held-out measure may come last.
        self._run.define_metric("*", step_metric="step")
        self._run.define_metric(f"{_POSITION}*", hidden=True)
        if self._run.offline:
            self.position, self.path = job.position, str(Path(self._run.dir).parents[1])
        else:
            self.position, self.url = self._position_on_the_server(), self._run.url
        self._run.summary["status"] = "running"
        for name in self._run.summary.keys():  # noqa: SIM118  (it is no dict)
            if name.startswith("error."):  # from before a retry
                del self._run.summary[name]

    def _position_on_the_server(self) -> Position:
        """Returns the last steps that W&B has received.

        `log` only queues a row, so each row carries its position, which is read back here.
        """
        steps = {name: self._run.summary.get(_POSITION + name) for name in get_args(Series)}
        return Position(**{name: step for name, step in steps.items() if step is not None})

    def log(self, points: list[Point]) -> None:
        for point in points:
            self._run.log(
                point.numbers | dict.fromkeys(("step", _POSITION + point.series), point.step)
            )

    def close(self, ending: Close) -> None:
        self._run.summary.update(ending.summary)
        if ending.status not in ("succeeded", "failed", "cancelled"):
            self._run.mark_preempting()
        self._run.finish(exit_code=0 if ending.status == "succeeded" else 1)

    def abandon(self) -> None:
        self.close(Close(status="running", summary={}))
