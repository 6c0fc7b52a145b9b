"""The arithmetic that a step needs, and the fastest rate at which this machine multiplies."""

import time
from functools import partial

import numpy as np
import torch

from core.data.token_file import read_tokens
from core.engine.kernels import KERNELS, Kernel, available_kernels, pack
from core.engine.tree import PrefixTree
from core.models.config import load_config, skeleton
from core.protocol.tasks import JobTask
from core.sizing.shape import Shape

TIMED_SECONDS = 0.15  # for each kernel


def needed_operations(task: JobTask, metrics: list[dict[str, float]]) -> list[float]:
    """Returns each step's operations under LoRA, given the metrics that Tunery reported of it.

    They count each distinct token of the whole batch once, and the head on trained tokens. What a
    recurrent layer does besides its linear layers is not counted.
    """
    plan, base = task.plan, task.plan.start.base
    shape = Shape.of(skeleton(base, load_config(base, {}), "tokens"))
    examples, training = read_tokens(task.prepared)["train"], plan.spec.training
    order = torch.randperm(len(examples), generator=torch.Generator().manual_seed(training.seed))
    more_passes = bool(plan.spec.reference) + bool(plan.sampled_at_once)
    operations = []
    for rows, reported in zip(order.split(training.batch_size), metrics, strict=False):
        batch = [examples[row] for row in rows.tolist()]
        sequences = [ids for example in batch for ids in example["input_ids"]]
        trained = [mask for example in batch for mask in example["trained"]]
        if group_size := getattr(plan.spec.algorithm, "group_size", 0):
            sequences, trained = _completed(sequences, group_size, reported["completion_tokens"])
        if abs(sum(map(len, sequences)) - reported["tokens"]) > 1:
            raise RuntimeError("Tunery's step had other rows than the benchmark has counted.")
        tree = PrefixTree.of([np.array(ids) for ids in sequences])
        targets = np.concatenate([p[np.array(t)] for p, t in zip(tree.paths, trained, strict=True)])
        # No target is predicted from a sequence's last token, so that need not run.
        run = np.unique(np.concatenate([path[:-1] for path in tree.paths]))
        frozen = 2 * len(run) * shape.linear_parameters
        frozen += 2 * len(np.unique(targets)) * shape.hidden * shape.outputs
        # For these the backward pass costs twice the forward pass. For frozen weights it costs the
        # same.
        others = 2 * len(run) * plan.trainable_parameters
        others += 4 * shape.attending * shape.attention * int((tree.positions[run] + 1).sum())
        operations.append(frozen * (2 + more_passes) + others * (3 + more_passes))
    return operations


def _completed(
    prompts: list[list[int]], group_size: int, mean_length: float
) -> tuple[list[list[int]], list[list[bool]]]:
    """Returns each prompt with stand-ins for its completions, and which tokens are trained."""
    count, sequences, trained = len(prompts) * group_size, [], []
    lengths = np.diff(np.round(np.arange(count + 1) * mean_length)).astype(int)
    for number, length in enumerate(lengths):
        prompt = prompts[number // group_size]
        sequences.append(prompt + [number] * length)
        trained.append([False] * len(prompt) + [True] * length)
    return sequences, trained


def matmul_rates(device: str, dtype: str) -> dict[str, float]:
    """Returns each kernel's operations a second on large square matrices.

    On a CPU a bfloat16 product can also be made in float32, so that precision counts for both.
    """
    if device == "cuda":
        return {f"torch in {dtype}": _rate(KERNELS["torch"], _square(8192, dtype, device))}
    rates = {}
    for precision in dict.fromkeys([dtype, "float32"]):
        matrix = _square(1024, precision, device)
        for name in available_kernels(matrix.dtype):
            weight = pack(matrix) if name == "onednn_packed" else matrix
            rates[f"{name} in {precision}"] = _rate(KERNELS[name], matrix, weight)
    return rates


def _square(size: int, dtype: str, device: str) -> torch.Tensor:
    return torch.randn(size, size, dtype=getattr(torch, dtype), device=device)


def _rate(kernel: Kernel, matrix: torch.Tensor, weight: torch.Tensor | None = None) -> float:
    multiply, times = partial(kernel, matrix, matrix if weight is None else weight, None), []
    while len(times) < 3 or sum(times[1:]) < TIMED_SECONDS:
        began = time.perf_counter()
        multiply()[0, 0].item()  # reading a value waits for a GPU
        times.append(time.perf_counter() - began)
    return 2 * len(matrix) ** 3 / min(times)
