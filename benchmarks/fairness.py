"""The scheduling function against first come, first served: 200 users on 64 GPUs, simulated.

python -m benchmarks.fairness [--days 7] [--load 0.85] [--seed 0]
"""

import argparse
import random
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from core.scheduling.schedule import schedule
from core.scheduling.simulation import Simulation
from core.scheduling.snapshot import Decision, Demand, Snapshot, WorkerDevice
from core.spec.hardware import Device, DeviceNeeds

USERS, HOUR = 200, 3600
SAVE, RELOAD = 15, 45  # the seconds that it costs a job to give up its GPUs and resume
DEVICES = [
    WorkerDevice(f"box-{box}", Device(id=str(n), kind="cuda", name="GPU", memory_bytes=80))
    for box in range(8)
    for n in range(8)
]
Arrivals = list[tuple[float, Demand]]


def workload(days: float, load: float, draw: random.Random) -> Arrivals:
    """Returns random job arrivals that fill `load` of the GPUs' time.

    A few users submit most jobs. One submission in twenty is a sweep of 10 to 50 jobs. Every job
    fills its GPUs, so that sharing one gives the scheduler no advantage.
    """
    arrivals, work = [], 0.0
    while work < load * len(DEVICES) * days * 24 * HOUR:
        [owner] = draw.choices(range(USERS), [1 / (rank + 3) for rank in range(USERS)])
        is_sweep, at = draw.random() < 0.05, draw.uniform(0, days * 24 * HOUR)
        [count] = [1] if is_sweep else draw.choices([1, 2, 4, 8], [80, 10, 7, 3])
        typical = min(draw.lognormvariate(0, 1.2) * HOUR / 2, 24 * HOUR)
        needs = DeviceNeeds(kind="cuda", memory_bytes=60, count=count)
        for _ in range(draw.randint(10, 50) if is_sweep else 1):
            seconds = typical * draw.uniform(0.8, 1.2)
            arrivals.append((at, Demand("", str(owner), 0, 0, needs, seconds)))
            work += seconds * count
    arrivals.sort(key=lambda arrival: arrival[0])
    return [(at, replace(job, job_id=str(n), number=n)) for n, (at, job) in enumerate(arrivals)]


def in_order_of_arrival(snapshot: Snapshot, *, may_pass: bool) -> Decision:
    taken = {device_id for each in snapshot.running for device_id in each.device_ids}
    free = defaultdict(list)
    for offered in snapshot.offered_devices:
        if offered.device_id not in taken:
            free[offered.worker].append(offered.device_id)
    decision = Decision()
    for job in sorted(snapshot.waiting, key=lambda job: job.number):
        if fitting := [
            device_ids for device_ids in free.values() if len(device_ids) >= job.needs.count
        ]:
            device_ids = min(fitting, key=len)
            decision.starts[job.job_id] = tuple(device_ids.pop() for _ in range(job.needs.count))
        elif not may_pass:
            break
    return decision


def misjudging(errors: dict[str, float], snapshot: Snapshot) -> Decision:
    """Runs the real scheduler with wrong running times, since it never knows the true ones."""
    running = [
        replace(each, job=replace(each.job, seconds=each.job.seconds * errors[each.job.job_id]))
        for each in snapshot.running
    ]
    return schedule(replace(snapshot, running=running))


def measure(arrivals: Arrivals, decide: Callable[[Snapshot], Decision]) -> dict[str, str]:
    simulation = Simulation(Snapshot(0, DEVICES, []), arrivals, None, SAVE, RELOAD)
    started: dict[str, float] = {}
    firsts, seen, yields, yielded = set(), set(), 0, 0
    last, busy, has_queue, queue_seconds, busy_seconds = 0.0, 0, False, 0.0, 0.0
    for moment, decision in simulation.rounds(decide):
        queue_seconds += (moment.now - last) * has_queue
        busy_seconds += (moment.now - last) * has_queue * busy
        present = [*moment.waiting, *(each.job for each in moment.running)]
        owners = {job.owner for job in present if job.job_id in seen}
        for job in (job for job in present if job.job_id not in seen):
            firsts |= set() if job.owner in owners else {job.job_id}
            owners.add(job.owner)
            seen.add(job.job_id)
        for job_id in decision.starts:
            started.setdefault(job_id, moment.now)
        last, yields = moment.now, yields + len(decision.stops)
        yielded += sum(len(e.device_ids) for e in moment.running if e.job.job_id in decision.stops)
        busy = sum(map(len, [*decision.starts.values(), *(e.device_ids for e in moment.running)]))
        has_queue = len(moment.waiting) > len(decision.starts)

    def waits(which: Callable[[Demand], bool]) -> str:
        minutes = [(started[job.job_id] - at) / 60 for at, job in arrivals if which(job)]
        return _middle_and_tail(minutes, 0)

    spent, needed = Counter(), Counter()
    for at, job in arrivals:
        spent[job.owner] += simulation.ended_at[job.job_id] - at
        needed[job.owner] += job.seconds
    slowdowns = [spent[owner] / needed[owner] for owner in needed]
    jain = sum(slowdowns) ** 2 / len(slowdowns) / sum(each**2 for each in slowdowns)
    work = sum(job.seconds * job.needs.count for _, job in arrivals)
    return {
        "Wait of a user with nothing else queued or running, min": waits(
            lambda j: j.job_id in firsts
        ),
        "Wait of all jobs, min": waits(lambda job: True),
        "Wait of 8-GPU jobs, min": waits(lambda job: job.needs.count == 8),
        "A user's slowdown": _middle_and_tail(slowdowns, 2),
        "Jain's index of users' slowdowns": f"{jain:.2f}",
        "GPUs in use while a job waits": f"{busy_seconds / queue_seconds / len(DEVICES):.1%}",
        "Yields, and their cost in GPU time": f"{yields} ({yielded * (SAVE + RELOAD) / work:.1%})",
    }


def _middle_and_tail(values: list[float], digits: int) -> str:
    tail = statistics.quantiles(values, n=20)[-1]
    return f"{statistics.median(values):.{digits}f} / {tail:.{digits}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=float, default=7)
    parser.add_argument("--load", type=float, default=0.85)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    draw = random.Random(given.seed)
    arrivals = workload(given.days, given.load, draw)
    errors = {job.job_id: 2 ** draw.uniform(-1, 1) for _, job in arrivals}
    policies = {
        "Tunery": partial(misjudging, errors),
        "Strict order": partial(in_order_of_arrival, may_pass=False),
        "First that fits": partial(in_order_of_arrival, may_pass=True),
    }
    results = {name: measure(arrivals, decide) for name, decide in policies.items()}
    print(f"{len(arrivals)} jobs of {len({job.owner for _, job in arrivals})} users")
    print("| Median / 95th percentile |", " | ".join(results), "|")
    for row in results["Tunery"]:
        print(f"| {row} |", " | ".join(result[row] for result in results.values()), "|")


if __name__ == "__main__":
    main()
