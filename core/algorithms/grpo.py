"""Group relative policy optimisation (Shao et al., 2024), through TRL.

    advantage = (reward - its group's mean) / its group's standard deviation
    loss      = mean over tokens of -min(ratio * advantage, clip(ratio) * advantage) + beta * KL

A group whose answers all get one reward has an advantage of exactly 0.
"""

from typing import Any, Literal

import torch
from trl import GRPOConfig, GRPOTrainer

from core.engine.batches import Batch, trained_mask
from core.engine.fused_head import policy_inputs
from core.spec.reinforcement import Grpo
from core.training.grouped import GroupTrainer
from core.training.online import has_no_variance
from core.workspace.job import Job


def group_advantages(
    groups: torch.Tensor, scale: Literal["group", "batch", "none"]
) -> torch.Tensor:
    """Of rewards that are [groups, answers]."""
    advantages = groups - groups.mean(dim=1, keepdim=True)
    if scale != "none":
        advantages /= (groups.std(dim=1, keepdim=True) if scale == "group" else groups.std()) + 1e-4
    return advantages.masked_fill(has_no_variance(groups)[:, None], 0)


class GrpoTrainer(GroupTrainer, GRPOTrainer):
    def __init__(self, job: Job, model: Any, examples: Any) -> None:
        grpo = job.spec.algorithm
        assert isinstance(grpo, Grpo)
        settings = {"loss_type": grpo.loss_type, "epsilon_high": grpo.clip_high}
        super().__init__(job, model, examples, GRPOConfig, **settings)
        self.current_gradient_accumulation_steps = 1

    def with_advantages(self, batch: Batch) -> Batch:
        advantages = group_advantages(self.compared_rewards(batch), self.settings.scale_rewards)
        old = {"old": self.log_probs(batch)} if self.reuses_answers else {}
        return batch | old | {"advantages": advantages.flatten()}

    def count_items(self, batch: Batch) -> torch.Tensor:
        return trained_mask(batch).sum() if self.loss_type == "dapo" else super().count_items(batch)

    def mean_loss(self, batch: Batch, outputs: Any) -> torch.Tensor:
        self.observe_policy(batch, outputs)
        inputs = policy_inputs(batch["input_ids"], trained_mask(batch))
        inputs["advantages"] = batch["advantages"]
        inputs["num_items_in_batch"] = trained_mask(batch).sum()
        if "reference" in batch:
            inputs["ref_per_token_logps"] = batch["reference"][:, 1:]
        if "old" in batch:
            inputs["old_per_token_logps"] = batch["old"][:, 1:]
            ratios = (outputs.log_probs - batch["old"][:, 1:]).exp()
            outside = ratios != ratios.clamp(1 - self.epsilon_low, 1 + self.epsilon_high)
            self.tally_tokens("clipped_share", batch, outside)
        return self.trl_loss(inputs, outputs)
