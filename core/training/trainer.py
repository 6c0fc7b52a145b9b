"""What every algorithm's trainer shares: micro-batches, seeding, held-out loss and saving."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import Trainer

from core.evaluation.probe import Probe
from core.models.lora import has_frozen_embedding_copy
from core.training.batches import Batch, split
from core.training.job import Job
from core.training.peak import release_heap

HELD_OUT_ROWS_AT_ONCE = 256


class ManagedTrainer(Trainer):
    """Mixed in before a TRL trainer. A subclass says what a batch's loss is averaged over."""

    job: Job
    loss_is_scaled_for_ga = True
    step_tokens = 0
    step_loss = 0.0  # the Trainer's own running sum stays NaN for ever after one bad step

    def count_items(self, batch: Batch) -> torch.Tensor:
        """For each sequence, how many things its loss is a sum over."""
        raise NotImplementedError

    def summed_losses(self, batch: Batch) -> torch.Tensor:
        """Each sequence's loss, summed over its items."""
        raise NotImplementedError

    def check_against(self, probe: Probe, log_probs: torch.Tensor) -> None:
        """Raise if the loss does not agree with the model's plain output on the probe."""

    def training_step(self, model: Any, inputs: Batch, num_items_in_batch: Any = None) -> Any:
        # Seeding by step makes dropout the same after a resume, whatever ran in between.
        seeds = np.random.SeedSequence([self.args.seed, self.state.global_step])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        self.step_tokens = int(inputs["attention_mask"].sum())
        items = self.count_items(inputs).sum()
        micro_batches = self._split(inputs)
        self.current_gradient_accumulation_steps = len(micro_batches)
        losses = []
        for micro_batch in micro_batches:
            del micro_batch["example"]
            release_heap(self.job.device)
            losses.append(super().training_step(model, micro_batch, items))
        loss = torch.stack(losses).sum()
        self.step_loss = loss.item()
        return loss

    @torch.no_grad()
    def held_out(self, examples: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """Each example's summed loss and its count of items."""
        self.model.eval()
        losses, items = torch.zeros(2, len(examples), dtype=torch.float64)
        for first in range(0, len(examples), HELD_OUT_ROWS_AT_ONCE):
            rows = range(first, min(first + HELD_OUT_ROWS_AT_ONCE, len(examples)))
            for batch in self._split(self.data_collator(list(examples.select(rows)))):
                owners = batch.pop("example") + first
                items.index_add_(0, owners, self.count_items(batch).double())
                losses.index_add_(0, owners, self.losses_on_device(batch).double())
        return losses, items

    def losses_on_device(self, batch: Batch) -> torch.Tensor:
        with self.accelerator.autocast():
            on_device = {name: tensor.to(self.args.device) for name, tensor in batch.items()}
            return self.summed_losses(on_device).cpu()

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        assert output_dir is not None
        job, folder, step = self.job, Path(output_dir), self.state.global_step
        if job.spec.lora is None:
            job.save_whole(self.model, folder, step)
            return
        continued = job.plan.start.adapter_use == "train"
        with_embeddings = continued and has_frozen_embedding_copy(job.start_adapter())
        job.save_adapter(self.model, folder, step, with_embeddings=with_embeddings)

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would write its own at every checkpoint."""

    def _split(self, batch: Batch) -> list[Batch]:
        budget = self.job.spec.training.micro_batch_tokens
        assert budget is not None
        return split(batch, budget)
