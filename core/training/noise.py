"""Which tokens masked diffusion hides, and how much each then weighs in the loss.

Each sequence has its own stream of random numbers, so no masking depends on the rest of its batch.
"""

import math
import zlib
from collections.abc import Callable

import numpy as np
import torch

from core.engine.batches import Batch, trained_mask
from core.spec.diffusion import NoiseSchedule

EARLIEST = 1e-3
# At time t: the share that is masked, 1 - a(t), and the weight, -a'(t) / (1 - a(t)).
SCHEDULES: dict[NoiseSchedule, Callable[[float], tuple[float, float]]] = {
    "linear": lambda t: (t, 1 / t),
    "cosine": lambda t: (math.sin(math.pi * t / 2), math.pi / 2 / math.tan(math.pi * t / 2)),
}


def training_noise(batch: Batch, schedule: NoiseSchedule, seed: int, step: int) -> Batch:
    """By the seed and the step alone, so a resumed job and every rank draw the same."""

    def draw(row: int, maskable: int) -> tuple[np.ndarray, float]:
        generator = np.random.default_rng([seed, step, row])
        share, weight = SCHEDULES[schedule](generator.uniform(EARLIEST, 1))
        return generator.random(maskable) < share, weight

    return _noised(batch, draw)


def fixed_noise(batch: Batch, number: int, draws: int) -> Batch:
    """One of `draws` maskings, by each sequence's own ids. Together they span light to heavy.

    Masking exactly k of n tokens at a weight of n / k has the mean of the training loss under any
    schedule, and far less variance (Ou et al., 2024).
    """

    def draw(row: int, maskable: int) -> tuple[np.ndarray, float]:
        ids = batch["input_ids"][row][batch["attention_mask"][row].bool()]
        own = zlib.crc32(ids.numpy().astype("<i4").tobytes())
        generator = np.random.default_rng([own, number])
        count = min(int((number + generator.random()) / draws * maskable) + 1, maskable)
        return generator.permutation(maskable) < count, maskable / count

    return _noised(batch, draw)


def reply_mask(batch: Batch, stop_ids: list[int]) -> torch.Tensor:
    """The trained tokens without the fill, which is every stop token that follows another."""
    stops = torch.isin(batch["labels"], batch["labels"].new_tensor(stop_ids))
    return trained_mask(batch) & ~(stops & stops.roll(1, dims=1))


def _noised(batch: Batch, draw: Callable[[int, int], tuple[np.ndarray, float]]) -> Batch:
    maskable = trained_mask(batch)
    masked, weights = torch.zeros_like(maskable), torch.zeros(len(maskable))
    for row, own in enumerate(maskable):
        chosen, weights[row] = draw(row, int(own.sum()))
        masked[row, own] = torch.from_numpy(chosen)
    return batch | {"masked": masked, "weight": weights}
