"""What the algorithms that learn from ranked or labelled completions share."""

import hashlib
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from core.algorithms.base import Algorithm, Settings, row_sums
from core.algorithms.measures import HeldOut, SequenceScores
from core.engine.batches import Batch, Examples, trained_mask
from core.learner import Learner, ReferencePolicy
from core.protocol.tasks import Reporter

# A completion's log-probability differs by this much between a pass with gradients and one without.
ROUNDING = 1e-4


def completion_sums(log_probs: torch.Tensor) -> torch.Tensor:
    """Returns each completion's log-probability. The sum is taken in float64, so that padding does
    not change its rounding and break a tie."""
    return log_probs.sum(dim=1, dtype=torch.float64).float()


def wins(margins: torch.Tensor, tie: float = 0.0) -> torch.Tensor:
    """Returns 1 for a margin above `tie`, 0 for one below `-tie`, and 0.5 in between. A model that
    equals its reference therefore has an accuracy of 0.5."""
    return (margins.sign() * (margins.abs() > tie) + 1) / 2


def chosen_and_rejected(values: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """Splits a value of each held-out sequence into those of the two sides of each pair."""
    return torch.from_numpy(values[0::2]), torch.from_numpy(values[1::2])


def is_chosen(scores: SequenceScores) -> np.ndarray:
    """Returns whether each held-out sequence is the chosen one of its pair."""
    return np.arange(len(scores.values)) % 2 == 0


def with_mean_chosen_tokens(batch: Batch) -> Batch:
    """Adds what `chosen_nll` needs to a whole batch of pairs."""
    lengths = trained_mask(batch).sum(dim=1)
    return batch | {"mean_chosen_tokens": lengths[0::2].float().mean().repeat(len(lengths))}


def chosen_nll(batch: Batch, log_probs: torch.Tensor) -> torch.Tensor:
    """Returns each pair's part of the SFT loss on the chosen sequences. The mean over the whole
    batch's pairs is the loss per token, however the batch is cut."""
    return (-completion_sums(log_probs) / batch["mean_chosen_tokens"]).chunk(2)[0]


def pair_metrics(
    chosen_rewards: torch.Tensor, rejected_rewards: torch.Tensor, tie: float = 0.0
) -> dict[str, torch.Tensor]:
    """Returns the training metrics of pairs, from their completions' implicit rewards."""
    margins = chosen_rewards - rejected_rewards
    return {
        "accuracy": wins(margins, tie),
        "margin": margins,
        "chosen_reward": chosen_rewards,
        "rejected_reward": rejected_rewards,
    }


class ReferenceAlgorithm(Algorithm[Settings]):
    """An algorithm that compares each completion's log-probability with the reference policy's.

    The reference never changes, so it runs only once on each example.
    """

    def begin(self, learner: Learner, reference: ReferencePolicy | None, report: Reporter) -> None:
        super().begin(learner, reference, report)
        self._remembered: dict[int, list[float]] = {}
        self._held_out_reference: SequenceScores | None = None

    def reference_sums(self, examples: Examples) -> torch.Tensor:
        """Returns the reference's log-probability of each completion of some training examples."""
        if not self.job.plan.repeats_rows:
            return completion_sums(self.reference.log_probs(self.collate(examples)))
        keys = [_key(example) for example in examples]
        new = {k: e for k, e in zip(keys, examples, strict=True) if k not in self._remembered}
        if new:
            sums = completion_sums(self.reference.log_probs(self.collate(list(new.values()))))
            self._remembered.update(zip(new, sums.view(len(new), -1).tolist(), strict=True))
        return torch.tensor([self._remembered[key] for key in keys]).flatten()

    def observe_held_out(self, examples: Any) -> HeldOut:
        if self._held_out_reference is None:
            self._held_out_reference = self.score(examples, self._score_with_reference)
        return replace(super().observe_held_out(examples), reference=self._held_out_reference)

    def state(self) -> dict[str, Any]:
        """Returns the remembered sums. Computed again among other rows, they would be rounded
        differently, and a resumed job would not equal an undisturbed one."""
        keys, sums = list(self._remembered), list(self._remembered.values())
        return {"examples": torch.tensor(keys), "references": torch.tensor(sums)} if keys else {}

    def restore(self, state: dict[str, Any]) -> None:
        keys, sums = state["examples"].tolist(), state["references"].tolist()
        self._remembered = dict(zip(keys, sums, strict=True))

    def _score_with_reference(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        sums = row_sums(self.reference.log_probs(batch))
        return sums, np.zeros_like(sums)


def _key(example: dict[str, Any]) -> int:
    images = [span["key"] for spans in example.get("images") or [] for span in spans]
    text = repr([example["input_ids"], example["trained"], *images]).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)
