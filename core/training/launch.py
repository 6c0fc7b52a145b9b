"""Running the training stage as one process for each device, under torchrun's agent.

The ranks are forked, so they start with the imports done and stay in the stage's process group.
Nothing may run a torch operation or start CUDA before that.
"""

import ctypes
import multiprocessing
import os
import re
import shutil
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from core.engine.ranks import Ranks
from core.errors import TuneryError
from core.protocol.grading import UNREADABLE_JUDGEMENT
from core.protocol.tasks import Failed, JobTask, Note, Reporter, Update, WaitingForGraders
from core.sizing.peak import count_peak_of_others, process_peak_bytes, report_if_out_of_memory
from core.training.run import train
from core.workspace.job import Job

# One rank may merge or save a large model while the others wait. The worker notices real stalls.
_PATIENCE = timedelta(hours=6)
_PEER_GONE = re.compile("Connection (reset|closed) by|Broken pipe|remote process exited")


def train_on_ranks(task: JobTask, report: Reporter, stop: Callable[[], bool]) -> Path | None:
    """Runs `train` on every rank, and returns the first rank's result."""
    asked_to_stop, ended = multiprocessing.get_context("fork").Event(), threading.Event()

    def pass_on_stop() -> None:
        while not ended.wait(0.1):
            if stop():
                asked_to_stop.set()

    threading.Thread(target=pass_on_stop, daemon=True).start()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        launch = elastic_launch(_config(task, folder), _run_rank)
        try:
            results = launch(task, folder, report, asked_to_stop.is_set)
        except ChildFailedError as error:
            raise _first_failure(folder, error) from None
        finally:
            ended.set()
    count_peak_of_others(max(peak for _, peak in results.values()))
    return results[0][0]


def _config(task: JobTask, folder: Path) -> LaunchConfig:
    return LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=task.plan.device.count,
        run_id=task.job_id,
        rdzv_backend="c10d",
        rdzv_endpoint="localhost:0",
        local_addr="localhost",
        max_restarts=0,  # the queue retries, from a checkpoint
        start_method="fork",
        signals_to_handle="SIGHUP",  # SIGTERM asks for a checkpoint, and must not end the ranks
    )


def _report_own_grading(report: Reporter, update: Update) -> None:
    """Passes on what the first rank cannot know, since each rank grades its own completions."""
    is_unreadable = isinstance(update, Note) and update.type == UNREADABLE_JUDGEMENT
    if is_unreadable or isinstance(update, WaitingForGraders):
        report(update)


def _run_rank(
    task: JobTask, folder: Path, report: Reporter, stop: Callable[[], bool]
) -> tuple[Path | None, int]:
    ranks = Ranks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    try:
        _join(ranks, task.plan.device.kind, folder)
        heard = report if ranks.is_first else partial(_report_own_grading, report)
        weights = train(Job(task, ranks), heard, stop)
        ranks.wait_for_all()
        dist.destroy_process_group()
    except Exception as error:
        if not isinstance(error, TuneryError):
            traceback.print_exc()
        report_if_out_of_memory(error, report)
        with (folder / "failures").open("a") as failures:
            failures.write(Failed.of(error).model_dump_json() + "\n")
        if _PEER_GONE.search(str(error)):
            # A killed rank's sockets close before it has ended, and its end is the true cause.
            time.sleep(10)
        os._exit(1)  # a clean end would wait for the other ranks
    return weights, process_peak_bytes()


def _join(ranks: Ranks, device: str, folder: Path) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG: die with the stage
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]  # so that no library takes the process for one of its own ranks
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")  # the ranks are all on this box
    if device == "cuda":
        gpus = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        os.environ["CUDA_VISIBLE_DEVICES"] = gpus[ranks.rank]
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks.count))
    dist.init_process_group(
        "gloo" if device == "cpu" else "cpu:gloo,cuda:nccl",
        init_method=(folder / "store").as_uri(),
        rank=ranks.rank,
        world_size=ranks.count,
        timeout=_PATIENCE,
    )


def _first_failure(folder: Path, error: ChildFailedError) -> TuneryError:
    """Returns the error of the rank that failed first. The others fail only because it has gone."""
    signals = {-failure.exitcode for failure in error.failures.values() if failure.exitcode < 0}
    signals.discard(signal.SIGTERM)  # torchrun's agent sends this one to the surviving ranks
    if signals or not (folder / "failures").exists():
        # End as the rank did, so that the worker tells a crash from a lack of memory, and retries.
        shutil.rmtree(folder)
        os.kill(os.getpid(), min(signals, default=signal.SIGABRT))
    first = Failed.model_validate_json((folder / "failures").read_text().splitlines()[0])
    return first.as_error()
