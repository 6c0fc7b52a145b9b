"""A process with the slow imports done, which forks a new process for each stage of work.

    worker --(socket)--> fork server --fork--> keeper --fork--> stage

It runs no torch operation and starts no CUDA, since neither survives a fork. The keeper is the
stage's watchdog: it kills the stage when the worker dies or goes quiet, even if the stage hangs.
"""

import ctypes
import gc
import json
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import psutil

from core.models.hub_records import act_for
from core.protocol.hub import HubUser
from worker.process import stage
from worker.process.children import LAPSED, READY, STOP

_CUDA_NOT_INITIALIZED = 3
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def serve(control: socket.socket) -> None:
    _warm_up()
    can_fork = not _cuda_has_started()
    if not can_fork:
        print("An import started CUDA, so each stage must import anew.", file=sys.stderr)
    gc.freeze()  # or a child's collection would copy every page that it visits
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it ends when its socket closes
    control.sendall(READY)
    while descriptors := socket.recv_fds(control, 1, 3)[1]:
        if os.fork() == 0:
            control.close()
            _exit_after(_keep, *descriptors, can_fork)
        for descriptor in descriptors:
            os.close(descriptor)


def _keep(lifeline_fd: int, messages: int, log: int, can_fork: bool) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    lifeline = socket.socket(fileno=lifeline_fd)
    size = int.from_bytes(lifeline.recv(8, socket.MSG_WAITALL))
    request = json.loads(lifeline.recv(size, socket.MSG_WAITALL))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # the stage's orphans become this process's children
    pid = os.fork()
    if pid == 0:
        lifeline.close()
        _exit_after(_become_stage, request, messages, log, can_fork)
    with suppress(OSError):
        os.setpgid(pid, pid)  # both sides do it, so that neither can be too early
    os.close(messages)
    os.close(log)
    try:
        ending = _watch(pid, lifeline, request["patience_seconds"])
    finally:
        with suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # with whatever the stage has started
        with suppress(ChildProcessError):
            os.waitpid(pid, 0)
        _kill_orphans()
    with suppress(OSError):
        lifeline.sendall(ending.encode())


def _kill_orphans() -> None:
    """Kills the descendants that left the stage's process group, as torchrun's ranks do."""
    while orphans := psutil.Process().children():
        for orphan in orphans:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(orphan.pid, signal.SIGKILL)
                os.waitpid(orphan.pid, 0)


def _warm_up() -> None:
    """Does once what each stage would repeat. Nothing here may start CUDA."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    get_checkpoint_conversion_mapping("llama")  # the first call compiles every family's patterns
    if not os.environ["CUDA_VISIBLE_DEVICES"]:
        import bitsandbytes  # noqa: F401  (with a GPU in sight, this import starts CUDA)


def _watch(pid: int, lifeline: socket.socket, patience_seconds: float) -> str:
    """Waits for the stage and returns its exit code, or LAPSED if the worker dies or goes quiet."""
    heard_at = time.monotonic()
    while time.monotonic() - heard_at < patience_seconds:
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            return str(os.waitstatus_to_exitcode(status))
        if select.select([lifeline], [], [], 0.05)[0]:
            said, heard_at = lifeline.recv(4096), time.monotonic()
            if not said:
                break
            if STOP in said:
                os.kill(pid, signal.SIGTERM)
    return LAPSED


def _become_stage(request: dict[str, Any], messages: int, log: int, can_fork: bool) -> None:
    os.setpgid(0, 0)
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # die with the keeper
    os.write(messages, b"%d\n" % os.getpid())
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ["CUDA_VISIBLE_DEVICES"] = request["gpus"]
    if hub_user := request.pop("hub_user", None):  # so that it is not written to a file below
        act_for(HubUser.model_validate(hub_user))
    if can_fork:
        stage.run(request, messages)
    else:
        stage.run_in_new_interpreter(request, messages)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def _exit_after(function: Callable[..., None], *arguments: Any) -> NoReturn:
    """Calls the function and exits, as a forked process must never return into its parent's
    code."""
    try:
        function(*arguments)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_NOT_INITIALIZED)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
