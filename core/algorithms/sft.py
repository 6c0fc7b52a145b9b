"""Supervised fine-tuning, through TRL.

    loss = - sum of log p(token | tokens before it) over trained tokens / number of trained tokens

Both run over the whole optimizer batch, so a long reply weighs more than a short one, and the
gradient is the same however the batch is cut.
"""

from functools import partial
from typing import Any

import torch
from peft.utils import TrainableTokensWrapper
from trl import SFTConfig, SFTTrainer

from core.errors import unsupported
from core.evaluation.probe import Probe
from core.training.arguments import training_arguments
from core.training.batches import IGNORED, Batch, collate
from core.training.job import Job
from core.training.trainer import ManagedTrainer


class SftTrainer(ManagedTrainer, SFTTrainer):
    def __init__(self, job: Job, model: Any, examples: Any) -> None:
        self.job = job
        trainable = [(p, p.data) for p in model.parameters() if p.requires_grad]
        super().__init__(
            model=model,
            args=SFTConfig(
                **training_arguments(job), dataset_kwargs={"skip_prepare_dataset": True}
            ),
            data_collator=partial(collate, pad_id=job.tokenizer.pad_token_id),
            train_dataset=examples,
            processing_class=job.tokenizer,
        )
        # Given a tokenizer, the Trainer copies its pad id into the config. Reloaded, that would
        # freeze the token's embedding, and the pad token is often the terminator.
        self.processing_class = None
        # TRL rounds a QLoRA adapter to bfloat16, where small updates vanish.
        for parameter, in_float32 in trainable:
            parameter.data = in_float32
        # TRL reads the head's bias, which peft's wrapper for single rows does not pass on.
        head = model.get_output_embeddings()
        if isinstance(head, TrainableTokensWrapper):
            vars(head)["bias"] = head.original_module.bias

    def count_items(self, batch: Batch) -> torch.Tensor:
        return (batch["labels"][:, 1:] != IGNORED).sum(dim=1)

    def summed_losses(self, batch: Batch) -> torch.Tensor:
        return -self.model(**batch, fused_lm_head=True).log_probs.float().sum(dim=1)

    @torch.no_grad()
    def check_against(self, probe: Probe, log_probs: torch.Tensor) -> None:
        """TRL applies the output head itself, and misses a step that a model adds before it."""
        ids, positions = probe.sequences[0]
        targets = [ids[position + 1] for position in positions]
        plain = -log_probs[range(len(positions)), targets].mean()
        trained = [at - 1 in positions for at in range(len(ids))]
        batch = self.data_collator([{"input_ids": [ids], "trained": [trained]}])
        del batch["example"]
        fused = self.losses_on_device(batch)[0] / len(positions)
        if (fused - plain).abs() > 0.05 * (1 + plain):
            raise unsupported(
                "model",
                f"TRL's loss ({fused:.3f}) differs from that of the model's own output "
                f"({plain:.3f}), so this architecture would train wrongly. Choose another model.",
            )
