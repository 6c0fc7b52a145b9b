"""Against the papers' formulas, written out in plain Python for one answer at a time."""

import statistics

import pytest
import torch

from core.algorithms import ppo
from core.algorithms.grpo import group_advantages
from core.algorithms.online import clipped_losses
from core.algorithms.rloo import leave_one_out

MASK = torch.tensor([[0, 1, 1, 1, 0], [0, 0, 1, 1, 1], [0, 1, 0, 0, 0]]).bool()
SCORES = torch.tensor([1.0, -0.5, 2.0])
LOG_RATIOS, VALUES = torch.randn(2, 3, 5, generator=torch.Generator().manual_seed(0))


def test_rewards_and_advantages():
    rewards = ppo.token_rewards(SCORES, LOG_RATIOS, MASK, beta=0.1)
    advantages = ppo.gae(rewards, VALUES, MASK, gamma=0.9, lambda_=0.8)
    for row, mask in enumerate(MASK):
        paid = [-0.1 * ratio for ratio in LOG_RATIOS[row][mask].tolist()]
        paid[-1] += SCORES[row].item()
        values = [*VALUES[row][mask].tolist(), 0.0]
        deltas = [reward + 0.9 * values[t + 1] - values[t] for t, reward in enumerate(paid)]
        expected = [sum(0.72**k * d for k, d in enumerate(deltas[t:])) for t in range(len(paid))]
        assert rewards[row][mask].tolist() == pytest.approx(paid, abs=1e-6)
        assert advantages[row][mask].tolist() == pytest.approx(expected, abs=1e-6)
    assert not rewards[~MASK].any() and not advantages[~MASK].any()


@pytest.mark.parametrize("keep_mean", [False, True])
def test_whitening_counts_sampled_tokens_only(keep_mean):
    chosen = VALUES[MASK].tolist()
    mean, deviation = statistics.mean(chosen), statistics.stdev(chosen)
    expected = [(value - mean) / deviation + keep_mean * mean for value in chosen]
    whitened = ppo.whiten(VALUES, MASK, keep_mean=keep_mean)
    assert whitened[MASK].tolist() == pytest.approx(expected, abs=1e-6)
    assert not whitened[~MASK].any()


@pytest.mark.parametrize(
    "ratio, advantage, loss, gradient",
    [(1.1, 2, -2.2, -2), (1.5, 2, -2.4, 0), (0.5, 2, -1, -2), (0.5, -2, 1.6, 0), (1.5, -2, 3, 2)],
)
def test_the_policy_loss_clips_only_gains(ratio, advantage, loss, gradient):
    ratio = torch.tensor(ratio, requires_grad=True)
    found = clipped_losses(ratio, torch.tensor(advantage), 0.2, 0.2)
    found.backward()
    assert (found.item(), ratio.grad.item()) == pytest.approx((loss, gradient))


@pytest.mark.parametrize(
    "value, loss, gradient", [(0.1, 0.405, -0.9), (0.6, 0.32, 0), (-0.6, 1.28, -1.6)]
)
def test_the_value_loss_clips_only_gains(value, loss, gradient):
    value = torch.tensor(value, requires_grad=True)
    found = ppo.value_losses(value, torch.tensor(0.0), torch.tensor(1.0), clip=0.2)
    found.backward()
    assert (found.item(), value.grad.item()) == pytest.approx((loss, gradient))


def test_a_group_with_one_reward_has_no_advantage_at_all():
    groups = torch.tensor([[0.1] * 7, [1.0] + [0.0] * 6])
    deviations = {"group": statistics.stdev([1] + [0] * 6), "batch": groups.std().item()}
    for scale in ("group", "batch", "none"):
        found = group_advantages(groups, scale)
        assert not found[0].any()
        assert found[1, 0].item() == pytest.approx(6 / 7 / deviations.get(scale, 1), rel=1e-3)
    assert leave_one_out(groups).flatten().tolist() == pytest.approx([0] * 7 + [1] + [-1 / 6] * 6)
    assert not leave_one_out(groups)[0].any()
