"""Telling a stage that hangs from one that is slow, and an out-of-memory kill from a crash."""

import mmap
import re
import signal
import time
from contextlib import suppress

import psutil

from core.protocol.tasks import HeldOutMeasured, StepDone, Update, WaitingForGraders
from core.store.recovery import Fault
from worker.devices.discovery import kernel_file
from worker.process.children import Child

# During training a hang may keep the processor busy, as a stuck collective does, so only reported
# steps count. A stage may be silent for this many times its longest step, plus
# TUNERY_STALL_SECONDS.
LONGEST_GAPS = 10
# Outside training a stage may be silent for long, as long as it computes, reads or writes.
BUSY_CORES, BUSY_BYTES_PER_SECOND = 0.01, 1000
# A checkpoint can take as long as many steps. A stage with this much I/O is writing or hashing one.
SAVING_BYTES_PER_SECOND = 20_000
# While a stage waits for a flush its own counters stand still, and the kernel's disk writes go on.
FLUSHING_BYTES_PER_SECOND = 2**20
_FIX = "Look in the job's log for the cause"


class Vitals:
    def __init__(self, child: Child, stall_seconds: float) -> None:
        self._child, self._stall_seconds, self._oom_kills = child, stall_seconds, oom_kills()
        self._reported_at = self._busy_at = self._looked_at = time.monotonic()
        self._work, self._longest_gap = (0.0, 0), 0.0
        self._excused_at = self._reported_at  # when it last saved, or waited for graders
        self._written = _written_to_disks()
        self._is_stepping = self._has_warned = False

    def note(self, update: Update) -> None:
        now = time.monotonic()
        if isinstance(update, WaitingForGraders):
            self._busy_at = self._excused_at = now
            return
        if isinstance(update, StepDone | HeldOutMeasured):
            self._longest_gap = max(self._longest_gap, now - self._reported_at)
        if isinstance(update, StepDone):
            self._is_stepping = update.seconds_left > 0
        self._reported_at = self._busy_at = now

    def stall(self) -> Fault | None:
        """Returns a fault if the stage seems to hang, and otherwise None."""
        now = time.monotonic()
        if now - self._looked_at >= self._stall_seconds / 4:
            self._look(now)
        if self._looked_at - self._busy_at >= self._stall_seconds:
            what = f"did nothing for {now - self._busy_at:.0f} s"
        elif (
            self._is_stepping
            and now - max(self._reported_at, self._excused_at)
            > LONGEST_GAPS * self._longest_gap + self._stall_seconds
        ):
            what = f"finished no step for {self._silence:.0f} s"
        else:
            return None
        fix = f"{_FIX}, or raise TUNERY_STALL_SECONDS"
        return Fault("stalled", f"The job's process {what}, and was ended.", fix)

    def silence_warning(self) -> str | None:
        """Returns a warning, only once, if a busy stage has long been silent. That may be
        harmless."""
        if self._has_warned or self._silence < 2 * self._stall_seconds:
            return None
        self._has_warned = True
        return f"The job's process is busy, but has reported nothing for {self._silence:.0f} s."

    def was_killed_for_memory(self) -> bool:
        return self._child.ending == str(-signal.SIGKILL) and oom_kills() > self._oom_kills

    def crash(self) -> Fault:
        return Fault("process_crashed", f"The job's process {self._child.how_it_ended}.", _FIX)

    @property
    def _silence(self) -> float:
        return time.monotonic() - self._reported_at

    def _look(self, now: float) -> None:
        work, passed = _work_of(self._child.pid), now - self._looked_at
        # A drop counts as activity too: a helper process that ends takes its counters with it.
        seconds, size = (abs(new - old) for new, old in zip(work, self._work, strict=True))
        if seconds > BUSY_CORES * passed or size > BUSY_BYTES_PER_SECOND * passed:
            self._busy_at = now
        written = _written_to_disks()
        is_flushing = written - self._written > FLUSHING_BYTES_PER_SECOND * passed
        if size > SAVING_BYTES_PER_SECOND * passed or (
            is_flushing and _waits_for_disk(self._child.pid)
        ):
            self._busy_at = self._excused_at = now
        self._work, self._written, self._looked_at = work, written, now


def _work_of(pid: int | None) -> tuple[float, int]:
    """Returns the processor seconds and the bytes of I/O so far, of a process and its
    descendants."""
    seconds, size = 0.0, 0
    for process in _with_descendants(pid):
        with suppress(psutil.Error, AttributeError, ValueError):  # not every system counts I/O
            seconds += sum(process.cpu_times()[:2])
            counters = process.io_counters()
            # Writes through a memory map show only in `write_bytes`.
            size += counters.read_chars + max(counters.write_chars, counters.write_bytes)
    return seconds, size


def _waits_for_disk(pid: int | None) -> bool:
    for process in _with_descendants(pid):
        with suppress(psutil.Error):
            if process.status() == psutil.STATUS_DISK_SLEEP:
                return True
    return False


def _with_descendants(pid: int | None) -> list[psutil.Process]:
    with suppress(psutil.Error):
        if pid:
            top = psutil.Process(pid)
            return [top, *top.children(recursive=True)]
    return []


def _written_to_disks() -> int:
    """Returns the bytes that the kernel has written back so far, to network disks too."""
    pages = re.search(r"^nr_written (\d+)", kernel_file("/proc/vmstat"), re.MULTILINE)
    return int(pages[1]) * mmap.PAGESIZE if pages else 0


def oom_kills() -> int:
    """Returns the kernel's count of out-of-memory kills: this cgroup's, or else the whole box's."""
    own = re.search(r"^0::(.*)", kernel_file("/proc/self/cgroup"), re.MULTILINE)
    for path in (f"/sys/fs/cgroup{own[1] if own else ''}/memory.events", "/proc/vmstat"):
        if count := re.search(r"^oom_kill (\d+)", kernel_file(path), re.MULTILINE):
            return int(count[1])
    return 0
