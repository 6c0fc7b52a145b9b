"""The forward passes that a batch takes: its micro-batches, shared out among the ranks."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from core.engine.batches import Batch
from core.engine.paths import StockPath
from core.sizing.peak import keep_heap, release_heap
from core.workspace.job import Job


class Passes:
    def __init__(self, job: Job, device: torch.device, together: int) -> None:
        self._job, self._ranks, self._device, self._together = job, job.ranks, device, together
        self.path = StockPath()

    def over(self, batch: Batch) -> Iterator[tuple[Batch, bool]]:
        """This rank's micro-batches, on its device, and whether each counts.

        The ranks of a sharded model gather each layer together, so one that has run out of work
        repeats a micro-batch that does not count.
        """
        budget = self._job.spec.training.micro_batch_tokens
        assert budget is not None
        numbered = batch | {"row": torch.arange(len(batch["input_ids"]))}
        shares = self.path.deal(numbered, self._ranks.count, budget, self._together)
        own, most = shares[self._ranks.rank], max(shares, key=len)
        idle = [most[-1]] * (len(most) - len(own)) if self._job.is_sharded else []
        # Whole weights' gradients and recomputed layers would leave a kept heap full of gaps.
        spec = self._job.spec
        is_steady = self.path.is_fast and spec.lora and not spec.training.activation_checkpointing
        for number, micro_batch in enumerate(own + idle):
            (keep_heap if is_steady else release_heap)(self._job.device)
            yield {name: t.to(self._device) for name, t in micro_batch.items()}, number < len(own)

    @torch.no_grad()
    def measure(
        self, batch: Batch, function: Callable[[Batch], Any], count: int = 1
    ) -> torch.Tensor:
        """[count, sequences, positions], from a function that gives `count` tensors a pass."""
        found = torch.zeros(count, *batch["input_ids"].shape)
        for micro_batch, counts in self.over(batch):
            values = torch.stack([tensor.float().cpu() for tensor in function(micro_batch)])
            if counts:
                found[:, micro_batch["row"].cpu(), : values.shape[2]] = values
        return self._ranks.sum(found)
