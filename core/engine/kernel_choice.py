"""Choosing the fastest matrix kernels for this CPU, and remembering the choice.

Kernels round differently, so a box measures once and keeps its choice: two runs of one spec then
give the same weights. A job keeps a copy, which it follows when it resumes on any box.
"""

import hashlib
import logging
import math
import platform
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import torch
from filelock import FileLock
from huggingface_hub import constants
from pydantic import BaseModel

from core.engine.kernels import FEW_ROWS, KERNELS, KernelName, available_kernels, pack
from core.folders import flush
from core.protocol.tasks import Note, Reporter

JOB_FILE = "kernels.json"
ROUNDS = 15
MARGIN = 1.1  # how much faster a kernel must be to take the place of a simpler one
_LABELS = {
    "torch": "torch's own kernel",
    "onednn": "oneDNN",
    "onednn_packed": "oneDNN on packed weights",
    "widened": "the float32 kernel",
}
_log = logging.getLogger(__name__)


class Kernels(BaseModel):
    """The kernels for one precision: for a training pass, and for a sampling step."""

    many_rows: KernelName = "torch"
    few_rows: KernelName = "torch"


class KernelChoice(BaseModel):
    float32: Kernels = Kernels()
    bfloat16: Kernels = Kernels()

    def of(self, dtype: torch.dtype) -> Kernels:
        if dtype == torch.float32:
            return self.float32
        return self.bfloat16 if dtype == torch.bfloat16 else _OF_TORCH

    def runs_here(self) -> bool:
        return all(
            {self.of(dtype).many_rows, self.of(dtype).few_rows} <= {*available_kernels(dtype)}
            for dtype in (torch.float32, torch.bfloat16)
        )


_OF_TORCH = Kernels()
_in_use: KernelChoice | None = None


def kernels_in_use() -> KernelChoice:
    """Returns this process's choice, which is the box's until `use_kernels` gives another."""
    return _in_use or use_kernels(choice_of_box())


def use_kernels(choice: KernelChoice) -> KernelChoice:
    global _in_use
    # Setting the threads also fixes how MKL shares out its work. Measuring has set them, and a
    # process that did not measure must round in the same way.
    torch.set_num_threads(torch.get_num_threads())
    _in_use = choice
    return choice


def use_kernels_of_job(job_folder: Path, dtype: str, report: Reporter) -> None:
    """Uses the kernels that a job on a CPU began with, and reports which they are."""
    choice = _remembered(job_folder / JOB_FILE, choice_of_box)
    if not choice.runs_here():
        choice = choice_of_box()
        message = (
            "This worker lacks a matrix kernel that the job began with. The job goes on with this "
            "worker's kernels, so its weights may differ in their last digits."
        )
        report(Note(type="kernels", level="warn", message=message))
    kernels = use_kernels(choice).of(getattr(torch, dtype))
    message = (
        f"On this {processor_name()}, the fast path multiplies {dtype} matrices with "
        f"{_LABELS[kernels.many_rows]}, and those of up to {FEW_ROWS} rows with "
        f"{_LABELS[kernels.few_rows]}."
    )
    report(Note(type="kernels", message=message, data=kernels.model_dump()))


def choice_of_box() -> KernelChoice:
    """Returns the choice for this processor and this torch, and measures it if there is none."""
    file = box_file()
    try:
        return _remembered(file, measure_kernels)
    except OSError as error:
        _log.warning(
            "The choice of matrix kernels cannot be kept in %s (%s), so each process measures it "
            "again. Set HF_ASSETS_CACHE to a folder that the worker can write.",
            file.parent,
            error.strerror,
        )
        return measure_kernels()


def box_file() -> Path:
    """Returns where the box's choice is kept. Boxes of several kinds may share the folder."""
    box = processor_name(), _cpu_info(), available_kernels(torch.bfloat16), str(torch.__version__)
    digest = hashlib.sha256(repr(box).encode()).hexdigest()[:16]
    return Path(constants.HF_ASSETS_CACHE) / "tunery" / f"kernels-{digest}.json"


def processor_name() -> str:
    name = _cpu_info().get("model name") or platform.processor() or platform.machine()
    return f"{name} with {torch.backends.cpu.get_cpu_capability()}"


def _cpu_info() -> dict[str, str]:
    """Returns what Linux says of the first processor's make."""
    file = Path("/proc/cpuinfo")
    lines = file.read_text().partition("\n\n")[0].splitlines() if file.exists() else []
    fields = {name.strip(): value.strip() for name, _, value in (s.partition(":") for s in lines)}
    return {name: fields[name] for name in ("model name", "cpu family", "model") if name in fields}


def _remembered(file: Path, choose: Callable[[], KernelChoice]) -> KernelChoice:
    """Returns the choice stored in the file, first making and storing it if there is none.

    A damaged file is replaced. If processes race, the first one's choice is kept.
    """
    with suppress(FileNotFoundError, ValueError):
        return KernelChoice.model_validate_json(file.read_bytes())
    with FileLock(file.with_suffix(".lock")):
        with suppress(FileNotFoundError, ValueError):
            return KernelChoice.model_validate_json(file.read_bytes())
        choice = choose()
        file.write_text(choice.model_dump_json(indent=1))
        flush(file)
        return choice


def measure_kernels() -> KernelChoice:
    """Times every kernel that runs here, which takes about a second."""
    with _one_thread(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        float32, bfloat16 = (
            Kernels(many_rows=_fastest(dtype, 512), few_rows=_fastest(dtype, 8))
            for dtype in (torch.float32, torch.bfloat16)
        )
    return KernelChoice(float32=float32, bfloat16=bfloat16)


def _fastest(dtype: torch.dtype, rows: int) -> KernelName:
    """Times the kernels in turns and compares their best times.

    Each trial takes a few milliseconds on one thread, so on a busy box some run undisturbed.
    """
    trials = {name: _trial(name, dtype, rows) for name in available_kernels(dtype)}
    if rows > FEW_ROWS:  # the backward pass would need a second packed copy of each weight
        trials.pop("onednn_packed", None)
    best = dict.fromkeys(trials, math.inf)
    for round_number in range(ROUNDS):
        for name, products in trials.items():
            if round_number >= 2 and best[name] > 8 * min(best.values()):
                continue  # emulated bfloat16 is too slow to be worth timing again
            began = time.perf_counter()
            for product in products:
                product()
            best[name] = min(best[name], time.perf_counter() - began)
    chosen: KernelName = "torch"
    for name, seconds in best.items():
        if seconds * MARGIN < best[chosen]:
            chosen = name
    return chosen


def _trial(name: KernelName, dtype: torch.dtype, rows: int) -> list[Callable[[], torch.Tensor]]:
    """Returns the products of a layer's forward and backward pass, or of a sampling step."""
    size = 512 if rows > FEW_ROWS else 1024
    inputs = torch.full((rows, size), 0.5, dtype=dtype, device="cpu")
    first, second = (inputs.new_full((size, size), 0.5) for _ in range(2))
    weights = [first, second.T if rows > FEW_ROWS else second]
    if name == "onednn_packed":
        weights = [pack(first), pack(second)]
    return [partial(KERNELS[name], inputs, weight, None) for weight in weights]


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
