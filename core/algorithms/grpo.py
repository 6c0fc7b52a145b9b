"""Group relative policy optimisation (Shao et al., 2024).

    advantage = (reward - its group's mean) / its group's standard deviation
    loss      = mean over tokens of -min(ratio * advantage, clip(ratio) * advantage) + beta * KL

`ratio` is a token's probability now, divided by its probability when it was sampled. A group whose
completions all get the same reward has an advantage of exactly 0.
"""

from typing import Literal

import torch

from core.algorithms.online import OnlineAlgorithm, clipped_losses, has_no_variance
from core.engine.batches import Batch, trained_mask
from core.learner import Loss, Outputs
from core.spec.reinforcement import Grpo
from core.workspace.job import Job


def group_advantages(
    groups: torch.Tensor, scale: Literal["group", "batch", "none"]
) -> torch.Tensor:
    """Returns the advantages of rewards that are [groups, completions]."""
    advantages = groups - groups.mean(dim=1, keepdim=True)
    if scale != "none":
        advantages /= (groups.std(dim=1, keepdim=True) if scale == "group" else groups.std()) + 1e-4
    return advantages.masked_fill(has_no_variance(groups)[:, None], 0)


def grpo_loss(settings: Grpo, batch: Batch, outputs: Outputs) -> Loss:
    """The batch has each completion's `advantages`. It has each token's `old` log-probability if
    the policy has moved since it sampled, and its `reference` one if `beta` is set."""
    trained, log_probs = trained_mask(batch), outputs.log_probs
    low, high = settings.clip, settings.clip_high or settings.clip
    ratios = (log_probs - batch.get("old", log_probs.detach())).exp()
    losses = clipped_losses(ratios, batch["advantages"][:, None], low, high)
    if settings.beta:
        # Schulman's estimate of the KL divergence. Weighted by the ratio, its gradient is unbiased.
        log_ratios = batch["reference"] - log_probs
        losses = losses + settings.beta * ratios * (log_ratios.exp() - log_ratios - 1)
    sums, lengths = (losses * trained).sum(dim=1), trained.sum(dim=1)
    weighted = sums * batch.get("sequences_per_rollout", 1)
    if settings.loss_type == "dapo":
        loss = sums.sum() / lengths.sum()
    elif settings.loss_type == "grpo":
        loss = (weighted / batch.get("rollout_tokens", lengths)).mean()
    else:
        loss = weighted.mean() / settings.max_new_tokens
    if "old" not in batch:
        return Loss(loss)
    return Loss(loss, {"clipped_share": (ratios != ratios.clamp(1 - low, 1 + high))[trained]})


class GrpoAlgorithm(OnlineAlgorithm[Grpo]):
    loss = staticmethod(grpo_loss)

    def __init__(self, settings: Grpo, job: Job) -> None:
        super().__init__(settings, job)
        self.mean_over = "tokens" if settings.loss_type == "dapo" else "sequences"

    def with_advantages(self, batch: Batch) -> Batch:
        advantages = group_advantages(self.compared_rewards(batch), self.settings.scale_rewards)
        old = {"old": self.learner.log_probs(batch)} if self.reuses_completions else {}
        return batch | old | {"advantages": advantages.flatten()[batch["example"]]}


ALGORITHM = GrpoAlgorithm
