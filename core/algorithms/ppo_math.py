"""PPO's arithmetic. Tensors are [answers, positions], and `mask` marks the sampled tokens."""

import torch


def token_rewards(
    scores: torch.Tensor, log_ratios: torch.Tensor, mask: torch.Tensor, beta: float
) -> torch.Tensor:
    """Each token pays for its log-ratio to the reference. The last also gets the answer's score."""
    is_last = mask & (mask.cumsum(dim=1) == mask.sum(dim=1, keepdim=True))
    return (scores[:, None] * is_last - beta * log_ratios) * mask


def whiten(values: torch.Tensor, mask: torch.Tensor, *, keep_mean: bool = False) -> torch.Tensor:
    chosen = values[mask]
    if len(chosen) < 2:
        return values * mask
    whitened = (values - chosen.mean()) * torch.rsqrt(chosen.var() + 1e-8)
    return (whitened + keep_mean * chosen.mean()) * mask


def gae(
    rewards: torch.Tensor, values: torch.Tensor, mask: torch.Tensor, gamma: float, lambda_: float
) -> torch.Tensor:
    """Generalised advantage estimation. Nothing follows an answer's last token."""
    advantages = torch.zeros_like(rewards)
    next_value = next_advantage = torch.zeros_like(rewards[:, 0])
    for at in reversed(range(rewards.shape[1])):
        surprise = rewards[:, at] + gamma * next_value - values[:, at]
        advantages[:, at] = (surprise + gamma * lambda_ * next_advantage) * mask[:, at]
        next_value, next_advantage = values[:, at] * mask[:, at], advantages[:, at]
    return advantages


def policy_losses(ratios: torch.Tensor, advantages: torch.Tensor, clip: float) -> torch.Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)


def value_losses(
    values: torch.Tensor, old_values: torch.Tensor, returns: torch.Tensor, clip: float
) -> torch.Tensor:
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - returns) ** 2, (clipped - returns) ** 2) / 2
