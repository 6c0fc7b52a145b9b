"""Estimates how long jobs will hold their devices: the plan's figure, corrected by past jobs."""

import math
from collections.abc import Iterable
from typing import Any

from sqlalchemy import select

from core.store.database import Transaction
from core.store.tables import Job, Json

PEERS = 50
# Guesses for a plan that was stored without an estimate, used until a job has run here: the seconds
# outside of the steps, and parameters x tokens per second.
_FIRST_OVERHEAD_SECONDS = 30
_FIRST_WORK_PER_SECOND = {"cpu": 1e10, "cuda": 1e13}


def pace_of(plan: Json) -> Json:
    """Returns a job's pace: the figures by which jobs of similar speed are matched.

    `step_seconds` is added once the job has done a step. The `expected` figures are the plan's,
    from the hardware alone. The overhead is all the time outside of the steps.
    """
    spec, device = plan["spec"], plan["device"]
    tokens = (
        spec["training"]["batch_size"] * plan["tokens"]["total"] / max(plan["rows"]["train"], 1)
    )
    pace = {
        "kind": device["kind"],
        "algorithm": spec["algorithm"]["name"],
        "parameters": plan["parameters"],
        "step_work": max(plan["parameters"] * tokens / device["count"], 1),
    }
    if (seconds := plan.get("estimated_seconds")) is not None:
        pace["expected_step"] = plan["estimated_step_seconds"]
        pace["expected_overhead"] = seconds - plan["steps"] * pace["expected_step"]
    return pace


def with_corrected_estimate(tx: Transaction, plan: Json) -> Json:
    """Returns a new plan, with its time corrected by the jobs that have run on such a device."""
    if plan.get("estimated_seconds") is None:
        return plan
    durations, pace = Durations(tx, []), pace_of(plan)
    if not durations.nearest_peer(pace):
        return plan
    step_seconds, overhead = durations.step_and_overhead(pace)
    return plan | {
        "estimated_seconds": math.ceil(plan["steps"] * step_seconds + overhead),
        "estimated_step_seconds": float(f"{step_seconds:.3g}"),
        "estimate_basis": "earlier_jobs",
    }


class Durations:
    """Estimates jobs' times from their peers: recent jobs whose steps were timed."""

    def __init__(self, tx: Transaction, unfinished: Iterable[Any]) -> None:
        """`unfinished` are rows with a job's `pace` and `progress`."""
        columns = select(Job.pace, Job.progress, Job.seconds_used, Job.attempt)
        latest = columns.where(Job.status == "succeeded").order_by(Job.number.desc()).limit(PEERS)
        self._peers = [
            row.pace | {"overhead": _overhead(row)} for row in tx.execute(latest) if _is_timed(row)
        ]
        self._peers += [row.pace for row in unfinished if _is_timed(row)][:PEERS]
        self._nearest: dict[object, Json | None] = {}

    def seconds_left(self, job: Any) -> float:
        progress = job.progress
        step_seconds, overhead = self.step_and_overhead(job.pace or {"kind": job.needs["kind"]})
        if progress["stage"] not in (None, "planning", "downloading", "loading"):
            overhead /= 2  # it has loaded
        return max(progress["total_steps"] - progress["step"], 0) * step_seconds + overhead

    def step_and_overhead(self, pace: Json) -> tuple[float, float]:
        """Returns the seconds that one step takes, and the job's seconds outside of its steps."""
        peer = self.nearest_peer(pace) or {}
        if "expected_step" in pace and (not peer or peer.get("expected_step")):
            step_seconds = pace["expected_step"] * _ratio(peer, "step_seconds", "expected_step")
            overhead = pace["expected_overhead"] * _ratio(peer, "overhead", "expected_overhead")
        else:
            peer = peer or {"step_seconds": 1, "step_work": _FIRST_WORK_PER_SECOND[pace["kind"]]}
            work = pace.get("step_work", peer["step_work"])
            step_seconds = peer["step_seconds"] * work / peer["step_work"]
            overhead = peer.get("overhead", _FIRST_OVERHEAD_SECONDS)
        return pace.get("step_seconds", step_seconds), overhead

    def nearest_peer(self, pace: Json) -> Json | None:
        """Returns the pace of the most similar job on the same kind of device, if there is one."""
        size = math.log2(pace.get("step_work", 1))
        key = pace["kind"], pace.get("algorithm"), round(size)
        if key not in self._nearest:
            self._nearest[key] = min(
                (peer for peer in self._peers if peer["kind"] == pace["kind"]),
                key=lambda peer: (
                    peer["algorithm"] != pace.get("algorithm"),
                    round(abs(math.log2(peer["step_work"]) - size)),
                ),
                default=None,
            )
        return self._nearest[key]


def _ratio(peer: Json, measured: str, expected: str) -> float:
    """Returns how many times longer than expected a peer took, or 1 if that is not known."""
    return peer[measured] / peer[expected] if measured in peer else 1


def _is_timed(job: Any) -> bool:
    return bool(job.pace and "step_seconds" in job.pace)


def _overhead(job: Any) -> float:
    training = job.progress["total_steps"] * job.pace["step_seconds"]
    return max(job.seconds_used - training, 1) / max(job.attempt, 1)
