"""Made-up jobs and devices, and the scheduler's decisions on them."""

from itertools import count

from core.scheduling.schedule import schedule
from core.scheduling.snapshot import Demand, Running, Snapshot
from core.settings import Policy
from core.spec.hardware import DeviceNeeds

NOW, SLICE, DAY = 100_000, Policy().time_slice_seconds, 86_400
NUMBERS = count()


def job(name, memory=60, devices=1, priority=0, seconds=DAY, kind="cuda", **fields):
    """Returns a job for the scheduler. The first letter of its name is its owner."""
    needs = DeviceNeeds(kind=kind, memory_bytes=memory, count=devices)
    return Demand(name, name[0], priority, next(NUMBERS), needs, seconds, **fields)


def on(demand, *devices, trained=10, **fields):
    return Running(demand, tuple(("box", str(n)) for n in devices), NOW - trained, **fields)


def decide(offered_devices, waiting, running=(), asking=None, **fields):
    return schedule(Snapshot(NOW, offered_devices, waiting, running, **fields), asking)


def placed(decision):
    return {name: "".join(device for _, device in where) for name, where in decision.starts.items()}
