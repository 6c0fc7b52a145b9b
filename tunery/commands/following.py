"""The commands watch and logs, which follow jobs to their end."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from tunery.commands import base, output, prediction_views, tables, views
from tunery.commands.base import Interrupted, JobId, JobIds
from tunery.commands.client_graders import OwnEnvironment, OwnGraders, local_code, serving
from tunery.commands.output import COLOURS, say, styled
from tunery.commands.wording import as_commands
from tunery.errors import JobCancelled, JobFailed, Unreachable, WaitTimeout

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

    from tunery.client import Client
    from tunery.types import Event, Job, Report

Timeout = Annotated[
    float | None,
    typer.Option(min=0, metavar="SECONDS", help="Stop watching after this long, with exit code 5."),
]
MOST_BARS = 8
# Long enough for the box to be restarted.
RETRY_SECONDS = 600


def connect_patiently() -> "Client":
    return base.connect(retry_seconds=RETRY_SECONDS)


def watch(
    ids: JobIds,
    timeout: Timeout = None,
    graders: OwnGraders = None,
    environment: OwnEnvironment = None,
) -> None:
    """Follow jobs to their end. Ctrl-C leaves them running.

    With --grader or --environment, this process also runs the jobs' `client` code.

    The exit code is 0 if all succeed, 3 if one fails, and 4 if one is cancelled."""
    code, client = local_code(graders, environment, only_own=True), connect_patiently()
    jobs = base.find_jobs(client, ids)
    with serving(client, [job.id for job in jobs], code):
        if len(ids) == 1 and base.is_run_by_service(ids[0]):
            follow_sweep(client, ids[0], timeout)
        else:
            follow(client, jobs, timeout, is_group=not base.is_one_job(ids))


def logs(
    job: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
) -> None:
    """Print what a job's processes have printed."""
    client = connect_patiently()
    with _leaves_running(f"tunery logs -f {job}"):
        for text in client.follow_logs(job) if follow else [client.logs(job)]:
            output.emit({"object": "log", "text": text})
            output.write(text.replace("\r\n", "\n").replace("\r", "\n"))
    if follow:
        _raise_outcome([client.job(job)])


def _until_ended(
    client: "Client", jobs: "list[Job]", timeout: float | None, *, is_group: bool
) -> "list[Job]":
    from rich.progress import BarColumn, SpinnerColumn, TextColumn

    label = TextColumn("{task.description}", markup=False)
    detail = TextColumn("{task.fields[detail]}", markup=False)
    with (
        _leaves_running(f"tunery watch {views.handle_of(jobs)}"),
        output.bars(SpinnerColumn(), label, BarColumn(24), detail) as bars,
    ):
        return _Watcher(client, bars, is_group).until_ended(jobs, timeout)


def follow_sweep(client: "Client", sweep_id: str, timeout: float | None) -> None:
    """Follows a sweep to its end, and shows its ranking and its winner's report."""
    from tunery.commands.tuning import show_sweep

    _until_ended(client, base.find_jobs(client, [sweep_id]), timeout, is_group=True)
    while (sweep := client.sweep(sweep_id)).status == "running":  # it ends just after its jobs
        time.sleep(0.2)
    say()
    show_sweep(client, sweep)
    report = client.report(sweep.best) if sweep.best and sweep.status == "succeeded" else None
    output.emit(sweep.model_dump() | {"report": report})
    if sweep.best and report:
        _show_result(client, client.job(sweep.best), report)
    elif sweep.status == "failed":
        trials = [client.job(sweep.best or trial.id) for trial in sweep.trials]
        _raise_outcome([job for job in trials if job.status == "failed"])
        client.wait_for_sweep(sweep)  # no job failed, so this raises the sweep's own error
    else:
        _raise_outcome(base.find_jobs(client, [sweep.best or sweep_id]))


def follow(client: "Client", jobs: "list[Job]", timeout: float | None, *, is_group: bool) -> None:
    """Follows jobs to their end, and shows their results. Raises if one did not succeed."""
    jobs = _until_ended(client, jobs, timeout, is_group=is_group)
    reports = {job.id: client.report(job) for job in jobs if job.status == "succeeded"}
    if is_group:
        say()
        show_group(client, jobs, reports)
    else:
        output.emit(jobs[0].model_dump() | {"report": reports.get(jobs[0].id)})
        if reports:
            _show_result(client, jobs[0], reports[jobs[0].id])
    _raise_outcome(jobs)


def _raise_outcome(jobs: "list[Job]") -> None:
    for status, kind in (("failed", JobFailed), ("cancelled", JobCancelled)):
        for job in (job for job in jobs if job.status == status):
            error = kind(job)
            error.message = as_commands(error.message, job.id)
            if job.attempts and error.code != "time_limit":  # that message already says what to do
                error.message += f"\nSee `tunery logs {job.id}`, or go on: tunery retry {job.id}"
            raise error


def show_group(client: "Client", jobs: "list[Job]", reports: "dict[str, Report]") -> None:
    views.show_comparison(client, jobs, reports)
    with_reports = [job.model_dump() | {"report": reports.get(job.id)} for job in jobs]
    output.emit(views.group_of(client, jobs) | {"jobs": with_reports})


def _show_result(client: "Client", job: "Job", report: "Report") -> None:
    say()
    assert job.plan
    plan, steps = job.plan.model_dump(), []
    if job.plan.prediction:
        prediction_views.show_predictions(client, job, report, wrong_rows=0)
        steps = prediction_views.next_steps(job)
    else:
        views.show_report(report, answers=0)
    makes_model = bool(plan["spec"]["exports"])
    if report.answers:
        steps.append([f"  tunery report {job.id}", "answers before and after"])
    is_only_gguf = plan["spec"]["exports"] == ["gguf"] and not plan["steps"]
    if makes_model and plan["start"]["head"] == "labels":
        steps.append([f"  tunery predict {job.id} DATA", "label new rows"])
    elif makes_model and not is_only_gguf and plan["start"]["head"] != "score":
        steps.append([f"  tunery chat {job.id}", "try it"])
    if makes_model:
        steps.append([f"  tunery download {job.id}", "get the weights"])
        steps.append([f"  tunery push {job.id} USER/NAME", "put them on the hub"])
    if "gguf" in (plan["spec"]["exports"] or []) and not is_only_gguf:
        steps.append([f"  tunery download {job.id} gguf", "get it for Ollama and llama.cpp"])
    if steps:
        say()
        say(styled("Next", bold=True))
        tables.table([], ([line, styled(f"# {why}", dim=True)] for line, why in steps))


@contextmanager
def _leaves_running(again: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        message = f"Stopped watching; nothing was cancelled. To watch again: {again}"
        raise Interrupted(message) from None
    except (Unreachable, WaitTimeout) as error:
        error.message += f"\nNothing was cancelled. To watch again: {again}"
        raise


class _Watcher:
    """Shows jobs' progress. It polls, as the event stream reports a step only every 5 seconds."""

    def __init__(self, client: "Client", bars: "Progress", is_group: bool) -> None:
        self._client, self._bars, self._is_group = client, bars, is_group
        self._tasks: dict[str, TaskID] = {}
        self._last_events: dict[str, str] = {}
        self._reasons: dict[str, str] = {}

    def until_ended(self, jobs: "list[Job]", timeout: float | None) -> "list[Job]":
        from tunery.transport import waiting_until

        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        latest = {job.id: job for job in jobs}
        for job in jobs:
            self._tell(job)
        while unfinished := [job for job in latest.values() if not job.has_ended]:
            self._draw(unfinished)
            if (left := deadline - time.monotonic()) <= 0:
                raise WaitTimeout(unfinished[0])
            time.sleep(min(0.5 + 0.1 * (len(unfinished) - 1), left))
            with waiting_until(deadline, unfinished[0]):
                for job in map(self._client.job, unfinished):
                    if not self._is_group or job != latest[job.id]:
                        self._tell(job)
                    latest[job.id] = job
        return list(latest.values())

    def _tell(self, job: "Job") -> None:
        for event in self._client.events(job, after=self._last_events.get(job.id)):
            self._last_events[job.id] = event.id
            output.emit(event.model_dump() | {"job_id": job.id})
            if self._is_news(event):
                message = as_commands(event.message, job.id)
                self._say(job, event.created_at, styled(message, fg=COLOURS.get(event.level)))
        reason = job.queue.reason if job.queue and job.status != "validating" else None
        if reason and reason.code != self._reasons.get(job.id) and not self._is_group:
            fix = f" To go on: tunery resume {job.id}" * (job.status == "paused")
            self._say(job, time.time(), reason.message + fix)
        self._reasons[job.id] = reason.code if reason else ""

    def _is_news(self, event: "Event") -> bool:
        if self._is_group:
            return event.type in ("status", "sweep") or event.level == "error"
        is_in_bar = event.type in ("progress", "stage") and sys.stdout.isatty()
        return not is_in_bar or self._bars.disable

    def _say(self, job: "Job", at: float, text: str) -> None:
        clock = styled(time.strftime("%T  ", time.localtime(at)), dim=True)
        say(clock, f"{job.name or job.id}: " * self._is_group, text)

    def _draw(self, unfinished: "list[Job]") -> None:
        shown = sorted(unfinished, key=lambda job: job.status != "running")[:MOST_BARS]
        for job_id in self._tasks.keys() - {job.id for job in shown}:
            self._bars.remove_task(self._tasks.pop(job_id))
        for job in shown:
            now, name = job.progress, f"{(job.name or job.id)[-30:]}: " * self._is_group
            left = f"{output.duration(now.seconds_left)} left" if now.seconds_left else None
            detail = "  ".join(filter(None, [views.steps_of(job), views.measures_of(job), left]))
            if job.id not in self._tasks:
                self._tasks[job.id] = self._bars.add_task("", total=None, detail="")
            self._bars.update(
                self._tasks[job.id],
                description=output.safe(name + views.state_of(job)),
                completed=now.step,
                total=now.total_steps or None,
                detail=detail,
            )
