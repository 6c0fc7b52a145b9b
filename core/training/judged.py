"""What DPO and KTO share: the log-ratio of a whole reply to the reference."""

from typing import Any

import torch

from core.training.batches import Batch
from core.training.job import Job
from core.training.trainer import ManagedTrainer


class RatioTrainer(ManagedTrainer):
    def __init__(self, job: Job, model: Any, examples: Any, args: Any) -> None:
        super().__init__(job, model, examples, args)
        self._held_out_references: dict[int, torch.Tensor] = {}

    def reference_sums(self, batch: Batch) -> torch.Tensor:
        return self.reference_log_probs(batch).sum(dim=1)

    def held_out_ratios(self, batch: Batch) -> torch.Tensor:
        """The held-out rows come in the same batches each time, so the reference runs once."""
        key = hash(batch["labels"].numpy().tobytes() + batch["input_ids"].numpy().tobytes())
        if key not in self._held_out_references:
            self._held_out_references[key] = self.reference_sums(batch)
        return self.log_probs(batch).sum(dim=1) - self._held_out_references[key]


def wins(margins: torch.Tensor) -> torch.Tensor:
    """A tie is half a win, so a model that equals its reference scores 0.5."""
    return (margins.sign() + 1) / 2
