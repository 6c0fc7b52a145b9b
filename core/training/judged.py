"""What DPO and KTO share: the log-ratio of a whole reply to the reference."""

import hashlib
import math
from typing import Any

import torch

from core.engine.batches import Batch, Examples
from core.training.trainer import ManagedTrainer
from core.workspace.job import Job

ROUNDING = 1e-4  # of a reply's log-probability, between a pass with gradients and one without


class RatioTrainer(ManagedTrainer):
    def __init__(self, job: Job, model: Any, examples: Any, args: Any) -> None:
        super().__init__(job, model, examples, args)
        self._held_out_references: dict[int, torch.Tensor] = {}
        self._remembered: dict[int, list[float]] = {}
        self._has_epochs = job.plan.steps > math.ceil(len(examples) / job.spec.training.batch_size)

    def reference_sums(self, batch: Batch) -> torch.Tensor:
        return reply_sums(self.reference_log_probs(batch))

    def remembered_sums(self, examples: Examples) -> torch.Tensor:
        """The reference runs on an example in the first epoch only."""
        if not self._has_epochs:
            return self.reference_sums(self.collate(examples))
        keys = [_key(example) for example in examples]
        new = {k: e for k, e in zip(keys, examples, strict=True) if k not in self._remembered}
        if new:
            sums = self.reference_sums(self.collate(list(new.values()))).view(len(new), -1)
            self._remembered.update(zip(new, sums.tolist(), strict=True))
        return torch.tensor([self._remembered[key] for key in keys]).flatten()

    def algorithm_state(self) -> dict[str, Any]:
        """Computed again among other rows, they would be rounded differently."""
        keys, sums = list(self._remembered), list(self._remembered.values())
        return {"examples": torch.tensor(keys), "references": torch.tensor(sums)} if keys else {}

    def restore(self, state: dict[str, Any]) -> None:
        keys, sums = state["examples"].tolist(), state["references"].tolist()
        self._remembered = dict(zip(keys, sums, strict=True))

    def held_out_ratios(self, batch: Batch) -> torch.Tensor:
        """The held-out rows come in the same batches each time, so the reference runs once."""
        key = hash(batch["labels"].numpy().tobytes() + batch["input_ids"].numpy().tobytes())
        if key not in self._held_out_references:
            self._held_out_references[key] = self.reference_sums(batch)
        return reply_sums(self.log_probs(batch)) - self._held_out_references[key]


def _key(example: dict[str, Any]) -> int:
    text = repr([example["input_ids"], example["trained"]]).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), signed=True)


def reply_sums(log_probs: torch.Tensor) -> torch.Tensor:
    """In float64, so that padding does not change a sum's rounding and break a tie."""
    return log_probs.sum(dim=1, dtype=torch.float64).float()


def wins(margins: torch.Tensor, tie: float = 0.0) -> torch.Tensor:
    """A tie is half a win, so a model that equals its reference scores 0.5."""
    return (margins.sign() * (margins.abs() > tie) + 1) / 2
