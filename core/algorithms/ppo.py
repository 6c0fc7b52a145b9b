"""Proximal policy optimisation (Schulman et al., 2017), as Ziegler et al. (2019) use it on text.

    loss = mean over tokens of the clipped policy loss + value_coefficient * the clipped value loss

The value head reads the policy's last hidden states, so no second backbone is held. It starts at 0
and is kept in checkpoints, but not in exports. Tensors here are [completions, positions], and
`mask` marks the sampled tokens.
"""

from typing import Any

import torch

from core.algorithms.online import OnlineAlgorithm, clipped_losses
from core.engine.batches import Batch, trained_mask
from core.learner import Learner, Loss, Outputs, ReferencePolicy
from core.protocol.tasks import Reporter
from core.spec.reinforcement import Ppo

# With its input normalised, one step of Adam moves a value by about this much at any model width.
VALUE_STEP = 0.1


def token_rewards(
    scores: torch.Tensor, log_ratios: torch.Tensor, mask: torch.Tensor, beta: float
) -> torch.Tensor:
    """Charges each token its log-ratio to the reference, and gives the last one the score."""
    is_last = mask & (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
    return (scores[:, None] * is_last - beta * log_ratios) * mask


def whiten(values: torch.Tensor, mask: torch.Tensor, *, keep_mean: bool = False) -> torch.Tensor:
    """Gives the values a variance of 1, and a mean of 0 unless `keep_mean` is set."""
    chosen = values[mask]
    if len(chosen) < 2:
        return values * mask
    whitened = (values - chosen.mean()) * torch.rsqrt(chosen.var() + 1e-8)
    return (whitened + keep_mean * chosen.mean()) * mask


def gae(
    rewards: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, gamma: float, lambda_: float
) -> torch.Tensor:
    """Returns generalised advantage estimates. The value after a completion's last token is 0."""
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = torch.zeros_like(rewards[:, 0])
    for at in reversed(range(rewards.shape[1])):
        td_error = rewards[:, at] + gamma * next_value - values[:, at]
        advantages[:, at] = (td_error + gamma * lambda_ * next_advantage) * mask[:, at]
        next_value, next_advantage = values[:, at] * mask[:, at], advantages[:, at]
    return advantages


def value_losses(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, clip: float
) -> torch.Tensor:
    """Returns half the squared error. A value that has moved over `clip` earns nothing more."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2


def ppo_loss(settings: Ppo, batch: Batch, outputs: Outputs) -> Loss:
    """The batch has `old` log-probabilities, `old_values`, `returns` and `advantages`."""
    mask, clip = trained_mask(batch), settings.clip
    ratios = (outputs.log_probs - batch["old"]).exp()[mask]
    policy = clipped_losses(ratios, batch["advantages"][mask], clip, clip)
    value = value_losses(
        outputs.values[mask], batch["old_values"][mask], batch["returns"][mask], settings.value_clip
    )
    metrics = {
        "policy_loss": policy,
        "value_loss": value,
        "clipped_share": (ratios - 1).abs() > clip,
    }
    return Loss(policy.mean() + settings.value_coefficient * value.mean(), metrics)


class NormalisedValueHead(torch.nn.Linear):
    """A linear layer on normalised hidden states, whose weights start at 0."""

    def reset_parameters(self) -> None:
        for parameter in self.parameters():
            torch.nn.init.zeros_(parameter)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        hidden = states.to(self.weight.device).float()
        return super().forward(torch.nn.functional.layer_norm(hidden, hidden.shape[-1:]))[..., 0]


class PpoAlgorithm(OnlineAlgorithm[Ppo]):
    mean_over = "tokens"
    router_loss = False
    loss = staticmethod(ppo_loss)

    def begin(self, learner: Learner, reference: ReferencePolicy | None, report: Reporter) -> None:
        super().begin(learner, reference, report)
        width = learner.model.get_output_embeddings().weight.shape[1]
        self._value_head = NormalisedValueHead(width, 1, device=learner.settings.device)
        learner.add_value_head(self._value_head, VALUE_STEP / width)

    def compared_rewards(self, batch: Batch) -> torch.Tensor:
        """Returns the whole batch as one group, since the value head is the baseline."""
        return batch["reward"][None]

    def rows_with_gradient(self, batch: Batch) -> None:
        """Every row runs, since the value head learns from all of them."""

    def with_advantages(self, batch: Batch) -> Batch:
        settings, mask = self.settings, trained_mask(batch)
        old = self.learner.predict(batch, "log_probs", "values")
        log_ratios = old.log_probs - batch.get("reference", old.log_probs)
        scores = batch["reward"] - settings.missing_terminator_penalty * ~batch["finished"]
        rewards = token_rewards(scores, log_ratios, mask, settings.beta)
        if settings.whiten_rewards:
            rewards = whiten(rewards, mask, keep_mean=True)
        advantages = gae(rewards, old.values, mask, settings.gamma, settings.gae_lambda)
        return batch | {
            "old": old.log_probs,
            "old_values": old.values,
            "returns": advantages + old.values,
            "advantages": whiten(advantages, mask) if settings.whiten_advantages else advantages,
        }

    def state(self) -> dict[str, Any]:
        return super().state() | {"value_head": self._value_head.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self._value_head.load_state_dict(state["value_head"])


ALGORITHM = PpoAlgorithm
