"""Masked diffusion (Sahoo et al., 2024; Nie et al., 2025).

Each sequence draws a time t, and each token of its completion is masked with probability 1 - a(t).

    loss = sum over masked tokens of -a'(t) / (1 - a(t)) * cross-entropy / number of maskable tokens

The sum and the count run over the whole batch. The EOS fill after a completion is masked and
trained like the completion. The held-out loss leaves it out, since learning only the fill would
look like an improvement. Each sequence has its own random numbers, whatever the other rows are.
"""

import math
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import torch

from core.algorithms.base import Algorithm, row_sums
from core.algorithms.measures import HeldOut, Measures, ScoreBatch, SequenceScores
from core.engine.batches import IGNORED, Batch, Examples, trained_mask
from core.learner import Loss, Outputs
from core.spec.diffusion import Diffusion, NoiseSchedule

EARLIEST = 1e-3
# At time t: the share of tokens that is masked, 1 - a(t), and the weight, -a'(t) / (1 - a(t)).
SCHEDULES: dict[NoiseSchedule, Callable[[float], tuple[float, float]]] = {
    "linear": lambda t: (t, 1 / t),
    "cosine": lambda t: (math.sin(math.pi * t / 2), math.pi / 2 / math.tan(math.pi * t / 2)),
}


def diffusion_loss(settings: Diffusion, batch: Batch, outputs: Outputs) -> Loss:
    """The batch marks its `masked` and `completion` tokens, and has each sequence's `weight`."""
    losses = -outputs.log_probs * batch["weight"][:, None]
    maskable, completion = trained_mask(batch), batch["completion"]
    metrics = {
        "reply_loss": losses[completion],
        "accuracy": outputs.is_top1[completion & batch["masked"]],
        "masked_share": batch["masked"][maskable],
    }
    return Loss(losses.sum() / maskable.sum(), metrics)


class DiffusionAlgorithm(Algorithm[Diffusion]):
    mean_over = "tokens"
    loss = staticmethod(diffusion_loss)

    def batches(self, examples: Examples, step: int) -> Iterator[Batch]:
        batch = self.collate(examples)
        batch["completion"] = self._completion_mask(batch)
        yield training_noise(batch, self.settings.schedule, self.job.spec.training.seed, step)

    def score_sequences(self, batch: Batch, score_batch: ScoreBatch) -> SequenceScores:
        """Estimates a lower bound on each completion's log-probability, from fixed maskings."""
        completion, draws = self._completion_mask(batch), self.settings.eval_draws
        without_fill = {"labels": batch["labels"].masked_fill(~completion, IGNORED)}
        values, hits, predictions = np.zeros((3, len(completion)))
        for number in range(draws):
            noised = fixed_noise(batch, number, draws)
            log_probs, right = score_batch(noised | without_fill)
            values += log_probs * noised["weight"].numpy() / draws
            hits += right
            predictions += row_sums(noised["masked"] & completion)
        example = batch["example"].numpy()
        return SequenceScores(values, row_sums(completion), example, hits, predictions)

    def measure(self, held_out: HeldOut) -> Measures:
        scores = held_out.scores
        assert scores
        predictions = np.maximum(scores.per_example(scores.predictions), 1)
        return Measures(
            loss=scores.per_example(-scores.values),
            tokens=scores.per_example(scores.tokens),
            means={"accuracy": scores.per_example(scores.hits) / predictions},
        )

    def _completion_mask(self, batch: Batch) -> torch.Tensor:
        """Marks the trained tokens except the fill: each stop token that follows another."""
        assert self.job.plan.diffusion
        labels = batch["labels"]
        stops = torch.isin(labels, labels.new_tensor(self.job.plan.diffusion.stop_ids))
        return trained_mask(batch) & ~(stops & stops.roll(1, dims=1))


def training_noise(batch: Batch, schedule: NoiseSchedule, seed: int, step: int) -> Batch:
    """Adds masks drawn from the seed and the step, so a resumed job and all ranks draw alike."""

    def draw(row: int, maskable: int) -> tuple[np.ndarray, float]:
        generator = np.random.default_rng([seed, step, row])
        share, weight = SCHEDULES[schedule](generator.uniform(EARLIEST, 1))
        return generator.random(maskable) < share, weight

    return _noised(batch, draw)


def fixed_noise(batch: Batch, number: int, draws: int) -> Batch:
    """Adds one of `draws` maskings, seeded by each sequence's ids. They range from light to heavy.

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


def _noised(batch: Batch, draw: Callable[[int, int], tuple[np.ndarray, float]]) -> Batch:
    maskable = trained_mask(batch)
    masked, weights = torch.zeros_like(maskable), torch.zeros(len(maskable))
    for row, own in enumerate(maskable):
        chosen, weights[row] = draw(row, int(own.sum()))
        masked[row, own] = torch.from_numpy(chosen)
    return batch | {"masked": masked, "weight": weights}


ALGORITHM = DiffusionAlgorithm
