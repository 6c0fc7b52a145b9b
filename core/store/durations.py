"""How long jobs will hold their devices, judged by the pace of the jobs before them."""

import math
from collections.abc import Iterable
from typing import Any

from sqlalchemy import select

from core.store.database import Transaction
from core.store.tables import Job, Json

PEERS = 50
# Until a job has run here: loading, export and check; and parameters x tokens in a second.
_FIRST_OVERHEAD_SECONDS = 30
_FIRST_WORK_PER_SECOND = {"cpu": 1e10, "cuda": 1e13}


def pace_of(plan: Json) -> Json:
    """What makes two jobs alike. `step_seconds` joins it once the job has done a step."""
    spec, device = plan["spec"], plan["device"]
    tokens = (
        spec["training"]["batch_size"] * plan["tokens"]["total"] / max(plan["rows"]["train"], 1)
    )
    return {
        "kind": device["kind"],
        "algorithm": spec["algorithm"]["name"],
        "parameters": plan["parameters"],
        "step_work": max(plan["parameters"] * tokens / device["count"], 1),
    }


class Durations:
    def __init__(self, tx: Transaction, unfinished: Iterable[Any]) -> None:
        """`unfinished` are rows with a job's `pace` and `progress`."""
        columns = select(Job.pace, Job.progress, Job.seconds_used, Job.attempt)
        latest = columns.where(Job.status == "succeeded").order_by(Job.number.desc()).limit(PEERS)
        self._peers = [
            row.pace | {"overhead": _overhead(row)} for row in tx.execute(latest) if _is_timed(row)
        ]
        self._peers += [row.pace for row in unfinished if _is_timed(row)][:PEERS]
        self._nearest: dict[object, Json] = {}

    def seconds_left(self, job: Any) -> float:
        progress, pace = job.progress, job.pace or {"kind": job.needs["kind"]}
        peer = self._peer_of(pace)
        step_seconds = pace.get("step_seconds")
        if step_seconds is None:
            work = pace.get("step_work", peer["step_work"])
            step_seconds = peer["step_seconds"] * work / peer["step_work"]
        overhead = peer.get("overhead", _FIRST_OVERHEAD_SECONDS)
        if progress["stage"] in ("training", "exporting", "evaluating", "checking"):
            overhead /= 2  # it has loaded
        return max(progress["total_steps"] - progress["step"], 0) * step_seconds + overhead

    def _peer_of(self, pace: Json) -> Json:
        size = math.log2(pace.get("step_work", 1))
        key = pace["kind"], pace.get("algorithm"), round(size)
        if key not in self._nearest:
            self._nearest[key] = min(
                (peer for peer in self._peers if peer["kind"] == pace["kind"]),
                key=lambda peer: (
                    peer["algorithm"] != pace.get("algorithm"),
                    round(abs(math.log2(peer["step_work"]) - size)),
                ),
                default={"step_seconds": 1, "step_work": _FIRST_WORK_PER_SECOND[pace["kind"]]},
            )
        return self._nearest[key]


def _is_timed(job: Any) -> bool:
    return bool(job.pace and "step_seconds" in job.pace)


def _overhead(job: Any) -> float:
    training = job.progress["total_steps"] * job.pace["step_seconds"]
    return max(job.seconds_used - training, 1) / max(job.attempt, 1)
