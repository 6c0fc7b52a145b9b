"""What quantising a mixture's experts saves, and the memory that its merge takes.

    python -m benchmarks.experts [--model qwen3-moe-1b]

Each figure is the peak of a fresh process's own memory on the CPU, less what it held before the
work began. Pages of mapped files do not count, since the system takes them back when it needs to.
"""

import argparse
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import torch

from core.models import sources
from core.models.config import load_config, load_tokenizer, skeleton
from core.models.loading import embedding_rows, load_base
from core.models.new_adapter import add_adapter
from core.models.writing.whole_model import WholeModel
from core.sizing.memory import frozen_bytes
from core.sizing.shape import Shape
from core.spec.weights import FourBit, LoraSpec
from tests.support.shapes import write_model
from worker.process.environment import stage_environment

MIB = 2**20
QUANTIZATIONS = {
    "bfloat16": None,
    "nf4 without the experts": FourBit(method="nf4", experts=False),
    "nf4": FourBit(method="nf4", experts=True),
}


def own_memory() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def measured(work: Callable[[], object]) -> tuple[int, int]:
    """Returns the MiB that the work's result holds, and the most that the work took."""
    import bitsandbytes  # noqa: F401

    before, peak, done = own_memory(), [0], threading.Event()

    def watch() -> None:
        while not done.is_set():
            peak[0] = max(peak[0], own_memory())
            time.sleep(0.002)

    threading.Thread(target=watch).start()
    try:
        result = work()  # noqa: F841
        return (own_memory() - before) // MIB, (peak[0] - before) // MIB
    finally:
        done.set()


def load(folder: Path, name: str) -> tuple[int, int]:
    options = {"dtype": "bfloat16", "device": "cpu", "attention": "sdpa"}
    source = sources.local(folder)
    return measured(lambda: load_base(source, quantization=QUANTIZATIONS[name], **options))


def write_adapter(folder: Path) -> None:
    model = load_base(sources.local(folder), dtype="bfloat16", device="cpu", attention="sdpa")
    adapted = add_adapter(model, LoraSpec(), [])
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    adapted.save_pretrained(folder.with_name("adapter"))


def merge(folder: Path) -> tuple[int, int]:
    source = sources.local(folder)
    rows = embedding_rows(skeleton(source, load_config(source, {}), "tokens"))
    tokenizer = load_tokenizer(source)
    whole = WholeModel(source, "tokens", {}, tokenizer, rows, [tokenizer.eos_token_id])

    def work() -> None:
        values = whole.merged_with(folder.with_name("adapter"), None, "bfloat16", "cpu")
        whole.write(values, "bfloat16", folder.with_name("merged"))

    return measured(work)


def alone(function: Callable, *arguments: object) -> object:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="qwen3-moe-1b")
    arguments = parser.parse_args()
    os.environ.update(stage_environment([]))
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary) / "base"
        alone(write_model, arguments.model, folder, "250MB")
        source = sources.local(folder)
        shape = Shape.of(skeleton(source, load_config(source, {}), "tokens"))
        shards = [path.stat().st_size // MIB for path in sources.weight_files(source)]
        print(f"{shape.parameters / 1e9:.2f}B parameters, in {len(shards)} shards")
        for name, quantization in QUANTIZATIONS.items():
            held, peak = alone(load, folder, name)
            estimate = frozen_bytes(shape, "bfloat16", quantization) // MIB
            print(f"{name}: holds {held} MiB (estimate {estimate}), and {peak} MiB while it loads")
        alone(write_adapter, folder)
        _, peak = alone(merge, folder)
        print(f"merge: {peak} MiB, for {sum(shards)} MiB in shards of up to {max(shards)} MiB")


if __name__ == "__main__":
    main()
