"""A diffusion model's held-out loss and accuracy: on maskings that never change."""

from collections.abc import Callable
from typing import Any

import torch

from core.engine.batches import Batch
from core.models.unmasking import logits_at
from core.spec.diffusion import Diffusion
from core.training.noise import fixed_noise, reply_mask
from core.workspace.job import Job

InPasses = Callable[[Batch, Callable[[Any, Batch], torch.Tensor]], torch.Tensor]


def denoising_scores(batch: Batch, job: Job, in_passes: InPasses) -> torch.Tensor:
    """For each sequence: a bound on its reply's log-probability, that reply's tokens, the masks in
    it that were filled rightly, and all of them. The EOS fill is left out."""
    algorithm, denoiser = job.spec.objective, job.plan.diffusion
    assert isinstance(algorithm, Diffusion) and denoiser
    reply = reply_mask(batch, denoiser.stop_ids)

    def restore(model: Any, part: Batch) -> torch.Tensor:
        ids, asked = part["input_ids"], part["masked"] & part["reply"]
        noised = ids.masked_fill(part["masked"], denoiser.mask_id)
        logits = logits_at(model, noised, part["attention_mask"], asked, denoiser.shift_logits)
        logits, rows = logits.float().to(ids.device), asked.nonzero()[:, 0]
        losses = torch.nn.functional.cross_entropy(logits, ids[asked], reduction="none")
        hits = logits.argmax(dim=-1) == ids[asked]
        found = torch.stack([losses * part["weight"][rows], hits, torch.ones_like(losses)]).double()
        return found.new_zeros(3, len(ids)).index_add(1, rows, found)

    draws = algorithm.eval_draws
    maskings = (fixed_noise(batch, number, draws) | {"reply": reply} for number in range(draws))
    loss, right, asked = torch.stack([in_passes(each, restore) for each in maskings]).sum(dim=0)
    return torch.stack([-loss / draws, reply.sum(dim=1), right, asked])
