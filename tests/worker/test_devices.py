"""A worker's view of its box. The GPUs are made up; all else is real."""

import subprocess
import sys
import time
from types import SimpleNamespace

import pynvml
import pytest

from core.errors import TuneryError
from core.protocol.tasks import StepDone, WaitingForGraders
from worker.devices import discovery as devices
from worker.devices.other_programs import OtherPrograms
from worker.process import vitals


@pytest.fixture
def cards(monkeypatch):
    cards = {f"GPU-{n}": SimpleNamespace(total=80, used=0, processes=[]) for n in range(3)}

    def memory(card, version=None):
        if cards[card].used is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_GPU_IS_LOST)
        return cards[card]

    nvml = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "DeviceGetCount": lambda: len(cards),
        "DeviceGetHandleByIndex": lambda number: f"GPU-{number}",
        "DeviceGetHandleByUUID": lambda card: card,
        "DeviceGetUUID": lambda card: card,
        "DeviceGetName": lambda card: "A100",
        "DeviceGetCudaComputeCapability": lambda card: (8, 0),
        "DeviceGetMemoryInfo": memory,
        "DeviceGetComputeRunningProcesses": lambda card: cards[card].processes,
    }
    for name, function in nvml.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    monkeypatch.setattr(devices.importlib.metadata, "version", lambda _: "2.13.0")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return cards


@pytest.fixture
def process():
    def start(code):
        started.append(subprocess.Popen([sys.executable, "-c", code]))
        return started[-1].pid

    started = []
    yield start
    for each in started:
        each.kill()
        each.wait()


def test_a_worker_is_held_to_its_cards_or_divides_its_cpu(cards):
    assert [device.id for device in devices.find_devices("2,0")] == ["GPU-2", "GPU-0"]
    [whole], slots = devices.find_devices("cpu"), devices.find_devices("cpu", 2)
    assert [(s.id, s.memory_bytes) for s in slots] == [
        (id, whole.memory_bytes // 2) for id in ("cpu", "cpu-1")
    ]
    with pytest.raises(TuneryError, match="--slots divides a CPU"):
        devices.find_devices(None, 2)


def test_other_programs_memory_is_told_from_the_workers_own(cards, process):
    other_programs, card = OtherPrograms(devices.find_devices("0")), cards["GPU-0"]

    def held(used, planned, **by_pid):
        card.used = used
        card.processes = [SimpleNamespace(pid=pid, usedGpuMemory=20) for pid in by_pid.values()]
        return other_programs.held_bytes({"GPU-0": planned})["GPU-0"]

    assert held(10, planned=0) == 10
    assert held(45, planned=40, ours=process("import time; time.sleep(60)"), other=1) == 25
    # In a container no process id matches.
    assert (held(30, planned=40, ours=1), held(70, planned=40, ours=1)) == (10, 30)
    assert held(None, planned=0) == 80


SLOW_WRITER = """
import tempfile, time
with tempfile.TemporaryFile(buffering=0) as checkpoint:
    while checkpoint.write(bytes(50_000)):
        time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("code", "has_stepped", "verdict"),
    [
        ("import time; time.sleep(60)", False, "did nothing"),
        ("while True: pass", False, None),
        ("while True: pass", True, "finished no step"),
        (SLOW_WRITER, True, None),
    ],
)
def test_a_hang_is_told_from_silent_work(process, code, has_stepped, verdict):
    watch = vitals.Vitals(SimpleNamespace(pid=process(code)), stall_seconds=0.5)
    if has_stepped:
        watch.note(StepDone(step=1, metrics={}, seconds_left=9))
    deadline = time.monotonic() + (30 if verdict else 1.2)
    while not (fault := watch.stall()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert verdict in fault.what if verdict else fault is None and "busy" in watch.silence_warning()


@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_wait_for_slow_graders_is_no_hang(monkeypatch, has_stepped):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(vitals, "time", clock)
    watch = vitals.Vitals(SimpleNamespace(pid=None), stall_seconds=900)
    if has_stepped:
        watch.note(StepDone(step=1, metrics={}, seconds_left=9))
    for clock.now in range(30, 3600, 30):
        watch.note(WaitingForGraders())
        assert watch.stall() is None
    clock.now += 1200
    assert "did nothing" in watch.stall().what


@pytest.mark.parametrize("disk_writes", [True, False])
def test_a_wait_for_the_disk_is_a_hang_only_if_the_disk_stands_still(
    process, monkeypatch, disk_writes
):
    """A process in fsync uses no processor and moves no bytes of its own."""
    monkeypatch.setattr(vitals.psutil.Process, "status", lambda _: vitals.psutil.STATUS_DISK_SLEEP)
    monkeypatch.setattr(vitals, "_written_to_disks", lambda: disk_writes * time.monotonic() * 1e7)
    watch = vitals.Vitals(SimpleNamespace(pid=process("import time; time.sleep(60)")), 0.3)
    watch.note(StepDone(step=1, metrics={}, seconds_left=9))
    deadline = time.monotonic() + (1 if disk_writes else 30)
    while not (fault := watch.stall()) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert (fault is None) == disk_writes


def test_a_kill_is_put_down_to_memory_only_if_the_kernel_counted_one(monkeypatch):
    killed, faulted = (vitals.Vitals(SimpleNamespace(ending=end), 1) for end in ("-9", "-11"))
    assert not killed.was_killed_for_memory()
    so_far = vitals.oom_kills()
    monkeypatch.setattr(vitals, "kernel_file", lambda _: f"oom 0\noom_kill {so_far + 1}\n")
    assert killed.was_killed_for_memory() and not faulted.was_killed_for_memory()
