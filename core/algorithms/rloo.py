"""REINFORCE leave-one-out (Ahmadian et al., 2024).

    return    = reward - beta * (log p(completion) - log p_reference(completion))
    advantage = return - the mean return of the prompt's other completions
    loss      = mean over completions of -min(ratio * advantage, clip(ratio) * advantage)

A whole completion is one action, so `ratio` compares its whole probability now and when sampled.
An episode is one action too, or one for each of its sequences if it has several.
"""

import torch

from core.algorithms.online import (
    OnlineAlgorithm,
    clipped_losses,
    has_no_variance,
    rollout_rewards,
    sum_by_rollout,
)
from core.engine.batches import Batch
from core.learner import Loss, Outputs
from core.spec.reinforcement import Rloo


def leave_one_out(groups: torch.Tensor) -> torch.Tensor:
    """Returns the advantages of returns that are [groups, completions]."""
    others = (groups.sum(dim=1, keepdim=True) - groups) / (groups.shape[1] - 1)
    return (groups - others).masked_fill(has_no_variance(groups)[:, None], 0)


def rloo_loss(settings: Rloo, batch: Batch, outputs: Outputs) -> Loss:
    """The batch has each completion's `advantages`, and its `old` log-probability if the policy
    has moved since it sampled."""
    log_probs = outputs.log_probs.sum(dim=1)
    ratios = (log_probs - batch.get("old", log_probs.detach())).exp()
    losses = clipped_losses(ratios, batch["advantages"], settings.clip, settings.clip)
    loss = (losses * batch.get("sequences_per_rollout", 1)).mean()
    if "old" not in batch:
        return Loss(loss)
    return Loss(loss, {"clipped_share": (ratios - 1).abs() > settings.clip})


class RlooAlgorithm(OnlineAlgorithm[Rloo]):
    loss = staticmethod(rloo_loss)

    def with_advantages(self, batch: Batch) -> Batch:
        settings, returns = self.settings, rollout_rewards(batch)
        if settings.beta or self.reuses_completions:
            log_probs = self.learner.log_probs(batch).sum(dim=1)
            if settings.beta:
                log_ratios = log_probs - batch["reference"].sum(dim=1)
                returns = returns - settings.beta * sum_by_rollout(batch, log_ratios)
            if self.reuses_completions:
                batch = batch | {"old": log_probs}
        advantages = leave_one_out(returns.view(-1, settings.group_size)).flatten()
        if settings.normalize_advantages:
            advantages = advantages / (advantages.std() + 1e-4)  # their mean is 0 already
        return batch | {"advantages": advantages[batch["example"]]}


ALGORITHM = RlooAlgorithm
