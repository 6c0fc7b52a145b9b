"""Proximal policy optimisation (Schulman et al., 2017), as Ziegler et al. (2019) use it on text.

    loss = mean over tokens of the clipped policy loss + value_coefficient * the clipped value loss

The value head reads the policy's last hidden states, so no second backbone is held. It starts at 0,
is kept in checkpoints, and is no part of an export. `ppo_math` has the formulas.
"""

from typing import Any

import torch
from transformers import TrainingArguments
from trl.trainer.utils import add_fused_lm_head

from core.algorithms import ppo_math
from core.engine.batches import Batch, at_own_position, trained_mask
from core.models.heads import unwrapped
from core.training.arguments import training_arguments
from core.training.online import OnlineTrainer
from core.workspace.job import Job

# With its input normalised, one step of Adam moves a value by about this much at any model width.
VALUE_STEP = 0.1


class PpoTrainer(OnlineTrainer):
    def __init__(self, job: Job, model: Any, examples: Any) -> None:
        super().__init__(job, model, examples, TrainingArguments(**training_arguments(job)))
        policy = unwrapped(model)
        add_fused_lm_head(policy, self.settings.temperature, outputs=("log_probs", "entropy"))
        width = policy.get_output_embeddings().weight.shape[1]
        self.value_head = torch.nn.Linear(width, 1, device=self.args.device)
        for parameter in self.value_head.parameters():
            torch.nn.init.zeros_(parameter)
        self.value_of_states = self._value

    def _value(self, states: torch.Tensor) -> torch.Tensor:
        hidden = states.to(self.args.device).float()
        return self.value_head(torch.nn.functional.layer_norm(hidden, hidden.shape[-1:]))[..., 0]

    def _foreseen(self, batch: Batch) -> list[torch.Tensor]:
        """Each token's log-probability, and its value before it was drawn."""
        outputs = self.forward(batch)
        return [at_own_position(outputs.log_probs), at_own_position(outputs.state_values)]

    def compared_rewards(self, batch: Batch) -> torch.Tensor:
        """The value head is the baseline, so the whole batch is one group."""
        return batch["reward"][None]

    def with_advantages(self, batch: Batch) -> Batch:
        ppo, mask = self.settings, trained_mask(batch)
        old, values = self.passes.measure(batch, self._foreseen, count=2)
        log_ratios = old - batch.get("reference", old)
        scores = batch["reward"] - ppo.missing_terminator_penalty * ~batch["finished"]
        rewards = ppo_math.token_rewards(scores, log_ratios, mask, ppo.beta)
        if ppo.whiten_rewards:
            rewards = ppo_math.whiten(rewards, mask, keep_mean=True)
        advantages = ppo_math.gae(rewards, values, mask, ppo.gamma, ppo.gae_lambda)
        return batch | {
            "old": old,
            "old_values": values,
            "returns": advantages + values,
            "advantages": ppo_math.whiten(advantages, mask)
            if ppo.whiten_advantages
            else advantages,
        }

    def count_items(self, batch: Batch) -> torch.Tensor:
        return trained_mask(batch).sum()

    def mean_loss(self, batch: Batch, outputs: Any) -> torch.Tensor:
        self.observe_policy(batch, outputs)
        ppo, mask = self.settings, trained_mask(batch)
        ratios = (at_own_position(outputs.log_probs) - batch["old"]).exp()[mask]
        policy = ppo_math.policy_losses(ratios, batch["advantages"][mask], ppo.clip)
        values = at_own_position(outputs.state_values)
        value = ppo_math.value_losses(
            values[mask], batch["old_values"][mask], batch["returns"][mask], ppo.value_clip
        )
        self.tallies.add("policy_loss", policy)
        self.tallies.add("value_loss", value)
        self.tallies.add("clipped_share", (ratios - 1).abs() > ppo.clip)
        return policy.mean() + ppo.value_coefficient * value.mean()

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        rate = VALUE_STEP / self.value_head.in_features
        head = {"params": list(self.value_head.parameters()), "lr": rate, "weight_decay": 0.0}
        optimizer.add_param_group(head)
        return optimizer

    def algorithm_state(self) -> dict[str, Any]:
        return super().algorithm_state() | {"value_head": self.value_head.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.value_head.load_state_dict(state["value_head"])
