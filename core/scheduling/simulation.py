"""Simulates the scheduler forward in time, using estimates of how long each job takes."""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from core.scheduling.schedule import schedule
from core.scheduling.snapshot import Decision, Demand, Running, Snapshot, accrued, decayed

# How many times a forecast may consider a job or a device: about a third of a second's work.
FORECAST_EFFORT = 60_000


class Simulation:
    def __init__(
        self,
        start: Snapshot,
        arrivals: Iterable[tuple[float, Demand]] = (),
        awaits: Mapping[str, set[str]] | None = None,
        save_seconds: float = 5,
        reload_seconds: float = 15,
    ) -> None:
        """`awaits` maps a waiting job to the jobs that must end before it can start."""
        self.now, self.ended_at = start.now, dict[str, float]()
        self._start, self._arrivals, self._awaits = start, deque(arrivals), awaits or {}
        self._save_seconds, self._reload_seconds = save_seconds, reload_seconds
        self._usage = defaultdict(float, start.usage)
        self._waiting = {job.job_id: job for job in start.waiting}
        self._running = {each.job.job_id: each for each in start.running}
        self._leaves_at = {id: self.now for id, each in self._running.items() if each.is_leaving}

    def rounds(
        self, decide: Callable[[Snapshot], Decision] = schedule
    ) -> Iterator[tuple[Snapshot, Decision]]:
        """Yields a snapshot and a decision for each moment of change, until nothing can run."""
        while True:
            waiting = [job for job in self._waiting.values() if self._is_ready(job)]
            running = list(self._running.values())
            snapshot = replace(
                self._start, now=self.now, waiting=waiting, running=running, usage=self._usage
            )
            decision = decide(snapshot)
            yield snapshot, decision
            self._apply(decision)
            if not (self._running or self._arrivals):
                return
            self._advance(self._next_moment())

    def _is_ready(self, job: Demand) -> bool:
        return all(job_id in self.ended_at for job_id in self._awaits.get(job.job_id, ()))

    def _apply(self, decision: Decision) -> None:
        for job_id in decision.reserving:
            self._waiting[job_id] = replace(self._waiting[job_id], is_reserving=True)
        for job_id, device_ids in decision.starts.items():
            job = replace(self._waiting.pop(job_id), is_reserving=False)
            is_borrowing = job_id in decision.borrowing
            self._running[job_id] = Running(job, device_ids, self.now, is_borrowing=is_borrowing)
        for job_id in decision.stops:
            self._running[job_id] = replace(self._running[job_id], is_leaving=True)
            self._leaves_at[job_id] = self.now + self._save_seconds

    def _next_moment(self) -> float:
        time_slice = self._start.policy.time_slice_seconds
        moments = [self._arrivals[0][0] if self._arrivals else math.inf]
        for job_id, each in self._running.items():
            moments.append(self._leaves_at.get(job_id, self.now + each.job.seconds))
            if self._waiting and each.training_since is not None:
                # After its time slice, a job yields as soon as its owner's usage passes that of a
                # waiting owner, so look again regularly.
                slice_end = each.training_since + time_slice
                moments.append(slice_end if slice_end > self.now else self.now + time_slice / 4)
        return min(moments)

    def _advance(self, moment: float) -> None:
        policy, passed, self.now = self._start.policy, moment - self.now, moment
        kept, gained = decayed(1, passed, policy), accrued(passed, policy)
        for owner in self._usage:
            self._usage[owner] *= kept
        for job_id, each in list(self._running.items()):
            job = each.job
            self._usage[job.owner] += gained * job.needs.count
            if each.is_leaving:
                if self._leaves_at[job_id] <= moment:
                    del self._running[job_id], self._leaves_at[job_id]
                    self._waiting[job_id] = replace(job, seconds=job.seconds + self._reload_seconds)
            elif job.seconds - passed < 1e-3:
                del self._running[job_id]
                self.ended_at[job_id] = moment
            else:
                since = moment if each.training_since is None else each.training_since
                job = replace(job, seconds=job.seconds - passed)
                self._running[job_id] = replace(each, job=job, training_since=since)
        while self._arrivals and self._arrivals[0][0] <= moment:
            job = self._arrivals.popleft()[1]
            self._waiting[job.job_id] = job


def forecast_starts(snapshot: Snapshot, awaits: Mapping[str, set[str]]) -> dict[str, float]:
    """Returns when each waiting job would start if no new job arrived, omitting any that can't."""
    starts: dict[str, float] = {}
    unknown, effort = {job.job_id for job in snapshot.waiting}, 0
    for moment, decision in Simulation(snapshot, awaits=awaits).rounds():
        starts |= dict.fromkeys(unknown & decision.starts.keys(), moment.now)
        unknown -= decision.starts.keys()
        effort += len(snapshot.waiting) + 10 * len(moment.offered_devices) + 10
        if not unknown:
            break
        if effort > FORECAST_EFFORT:
            return _by_throughput(moment, decision, unknown) | starts
    return starts


def _by_throughput(moment: Snapshot, decision: Decision, unknown: set[str]) -> dict[str, float]:
    """Estimates start times as the work ahead of each job divided by the number of devices.

    This serves the end of a queue that is too long to simulate.
    """
    devices = max(
        sum(each.job.needs.count for each in moment.running), len(moment.offered_devices), 1
    )
    ahead = sum(each.job.seconds * each.job.needs.count for each in moment.running)
    jobs, starts = {job.job_id: job for job in moment.waiting}, {}
    for job_id, reason in decision.reasons.items():
        if reason not in ("no_device", "draining", "other_programs"):
            starts[job_id] = moment.now + ahead / devices
            ahead += jobs[job_id].seconds * jobs[job_id].needs.count
    return {job_id: at for job_id, at in starts.items() if job_id in unknown}
