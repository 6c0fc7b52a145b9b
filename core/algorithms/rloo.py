"""REINFORCE leave-one-out (Ahmadian et al., 2024), through TRL.

    return    = reward - beta * (log p(answer) - log p_reference(answer))
    advantage = return - the mean return of the prompt's other answers
    loss      = mean over answers of -min(ratio * advantage, clip(ratio) * advantage)

A whole answer is one action, so `ratio` is that of its whole probability.
"""

from typing import Any

import torch
from trl import RLOOConfig, RLOOTrainer

from core.engine.batches import Batch, trained_mask
from core.engine.fused_head import policy_inputs
from core.training.grouped import GroupTrainer
from core.training.online import has_no_variance
from core.workspace.job import Job


def leave_one_out(groups: torch.Tensor) -> torch.Tensor:
    """Of returns that are [groups, answers]."""
    others = (groups.sum(dim=1, keepdim=True) - groups) / (groups.shape[1] - 1)
    return (groups - others).masked_fill(has_no_variance(groups)[:, None], 0)


class RlooTrainer(GroupTrainer, RLOOTrainer):
    def __init__(self, job: Job, model: Any, examples: Any) -> None:
        super().__init__(job, model, examples, RLOOConfig)

    def with_advantages(self, batch: Batch) -> Batch:
        returns = batch["reward"]
        if self.beta or self.reuses_answers:
            batch = batch | {"old": self.log_probs(batch).sum(dim=1)}
        if self.beta:
            returns = returns - self.beta * (batch["old"] - batch["reference"].sum(dim=1))
        advantages = leave_one_out(returns.view(-1, self.settings.group_size)).flatten()
        if self.settings.normalize_advantages:
            advantages = advantages / (advantages.std() + 1e-4)  # their mean is 0 already
        return batch | {"advantages": advantages}

    def mean_loss(self, batch: Batch, outputs: Any) -> torch.Tensor:
        self.observe_policy(batch, outputs)
        log_probs = outputs.log_probs.detach().sum(dim=1)
        old = batch["old"] if self.reuses_answers else log_probs
        if self.reuses_answers:
            self.tallies.add("clipped_share", (log_probs - old).expm1().abs() > self.settings.clip)
        inputs = policy_inputs(batch["input_ids"], trained_mask(batch))
        return self.trl_loss(
            inputs | {"old_logps": old, "advantages": batch["advantages"]}, outputs
        )
