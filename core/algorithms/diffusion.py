"""Masked diffusion (Sahoo et al., 2024; Nie et al., 2025).

Each sequence draws a time t, and each token of its reply is masked with probability 1 - a(t).

    loss = sum over masked tokens of -a'(t) / (1 - a(t)) * cross-entropy / number of maskable tokens

Both run over the whole optimizer batch. The EOS fill after a reply is masked and trained like the
reply. The held-out loss leaves the fill out: learning that alone would pass for an improvement.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.nn.functional import cross_entropy
from transformers import TrainingArguments

from core.engine.batches import Batch, Examples, trained_mask
from core.errors import unsupported
from core.evaluation.denoising import denoising_scores
from core.models.probe import Probe
from core.models.unmasking import logits_at
from core.spec.diffusion import Diffusion
from core.training.arguments import training_arguments
from core.training.noise import reply_mask, training_noise
from core.training.trainer import ManagedTrainer, Measures
from core.workspace.job import Job


class Restored(NamedTuple):
    """[sequences, positions], and 0 wherever nothing was masked."""

    losses: torch.Tensor  # weighted
    hits: torch.Tensor  # whether the likeliest token is the right one


class DiffusionTrainer(ManagedTrainer):
    def __init__(self, job: Job, model: Any, examples: Any) -> None:
        assert isinstance(job.spec.algorithm, Diffusion) and job.plan.diffusion
        self.algorithm, self.denoiser = job.spec.algorithm, job.plan.diffusion
        super().__init__(job, model, examples, TrainingArguments(**training_arguments(job)))

    def updates(self, examples: Examples) -> Iterator[Batch]:
        batch, step = self.collate(examples), self.state.global_step
        yield training_noise(batch, self.algorithm.schedule, self.args.seed, step)

    def count_items(self, batch: Batch) -> torch.Tensor:
        return trained_mask(batch).sum()

    def forward(self, batch: Batch, model: Any = None) -> Restored:
        ids, masked = batch["input_ids"], batch["masked"]
        logits = self._logits(ids.masked_fill(masked, self.denoiser.mask_id), batch, masked)
        targets = ids[masked].to(logits.device)  # the head may be on another card
        found = (cross_entropy(logits, targets, reduction="none"), logits.argmax(-1) == targets)
        blank = torch.zeros(ids.shape, device=ids.device)
        losses, hits = (blank.masked_scatter(masked, values.to(blank)) for values in found)
        return Restored(losses * batch["weight"][:, None], hits)

    def mean_loss(self, batch: Batch, outputs: Restored) -> torch.Tensor:
        reply = reply_mask(batch, self.denoiser.stop_ids)
        self.tallies.add("reply_loss", outputs.losses[reply])
        self.tallies.add("accuracy", outputs.hits[reply & batch["masked"]])
        self.tallies.add("masked_share", batch["masked"][trained_mask(batch)])
        return outputs.losses.sum() / self.count_items(batch)

    def judge(self, examples: Examples) -> Measures:
        def in_passes(whole: Batch, of_part: Callable[[Any, Batch], torch.Tensor]) -> torch.Tensor:
            with self.accelerator.autocast():
                found = self.passes.measure(whole, lambda b: of_part(self.model, b)[..., None], 3)
            return found[..., 0].double()

        batch = self.collate(examples)
        scores = denoising_scores(batch, self.job, in_passes)
        totals = scores.new_zeros(4, len(examples)).index_add(1, batch["example"], scores)
        log_probs, items, right, asked = totals
        return {"loss": -log_probs, "items": items, "accuracy": right / asked.clamp(min=1)}

    @torch.no_grad()
    def check_against(self, probe: Probe, log_probs: torch.Tensor) -> None:
        """Some decoders keep a causal mask of their own, whatever their config says."""
        ids, mask_id = probe.sequences[0][0][:2], self.denoiser.mask_id
        rows = [[*ids, last] for last in (mask_id, self.denoiser.stop_ids[0])]
        device = self.args.device
        # Once with padding and once without, since attention takes another path for each.
        for attended in ([1, 1, 1], [1, 1, 1, 0]):
            batch = {"attention_mask": torch.tensor([attended], device=device)}
            second = torch.arange(len(attended), device=device)[None] == 1
            padded = (torch.tensor([(row * 2)[: len(attended)]], device=device) for row in rows)
            if torch.equal(*(self._logits(row, batch, second) for row in padded)):
                raise unsupported(
                    "model",
                    "This architecture's attention stays causal, so it cannot learn to fill "
                    "masks. Choose a model such as a Llama, Qwen, Gemma or ModernBERT.",
                )

    def _logits(self, ids: torch.Tensor, batch: Batch, wanted: torch.Tensor) -> torch.Tensor:
        shift = self.denoiser.shift_logits
        with self.accelerator.autocast():
            return logits_at(self.model, ids, batch["attention_mask"], wanted, shift).float()
