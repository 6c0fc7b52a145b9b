"""Supervised fine-tuning, through TRL.

    loss = - sum of log p(token | tokens before it) over trained tokens / number of trained tokens

Both run over the whole optimizer batch, so a long reply weighs more than a short one, and the
gradient is the same however the batch is cut.
"""

from typing import Any

import torch
from trl import SFTConfig, SFTTrainer

from core.engine.batches import Batch, Examples, at_own_position, trained_mask
from core.training.arguments import training_arguments
from core.training.trainer import ManagedTrainer, Measures
from core.workspace.job import Job


class SftTrainer(ManagedTrainer, SFTTrainer):
    def __init__(self, job: Job, model: Any, examples: Any) -> None:
        args = SFTConfig(**training_arguments(job), dataset_kwargs={"skip_prepare_dataset": True})
        super().__init__(job, model, examples, args)

    def count_items(self, batch: Batch) -> torch.Tensor:
        return trained_mask(batch).sum()

    def mean_loss(self, batch: Batch, outputs: Any) -> torch.Tensor:
        self.tally_tokens("entropy", batch, outputs.entropy)
        self.tally_tokens("mean_token_accuracy", batch, outputs.is_top1)
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask", "labels")}
        return self.trl_loss(inputs, outputs)

    def judge(self, examples: Examples) -> Measures:
        batch = self.collate(examples)
        log_probs, is_top1 = self.passes.measure(batch, self._of_each_token, count=2)
        sequences = {"loss": -log_probs, "items": trained_mask(batch)}
        if self.job.spec.training.measures_last_step:  # the report could not end this curve
            sequences["hits"] = is_top1 * trained_mask(batch)
        totals = torch.zeros(len(examples), dtype=torch.float64)
        return {
            name: totals.index_add(0, batch["example"], values.double().sum(dim=1))
            for name, values in sequences.items()
        }

    def _of_each_token(self, batch: Batch) -> list[torch.Tensor]:
        outputs = self.forward(batch)
        return [at_own_position(outputs.log_probs), at_own_position(outputs.is_top1)]
