"""An episode counts once in a loss, however many sequences its chat template makes of it."""

from types import SimpleNamespace

import pytest
import torch

from core.algorithms import ALGORITHMS
from core.algorithms.online import with_rollout_weights
from core.engine.batches import collate, trained_mask
from core.learner import Outputs
from core.spec.reinforcement import Grpo, Rloo

REWARDS = torch.tensor([1.0, 0.0, 0.25, 3.0])
WHOLE = [[[1, 2, 3, 4]], [[5]], [[6, 7, 8]], [[9, 10]]]
SPLIT = [[[1], [2, 3], [4]], [[5]], [[6, 7], [8]], [[9, 10]]]


def gradient(settings, episodes):
    """Returns the gradient on each token's log-probability, which is a function of its id."""
    examples = [
        {
            "input_ids": [[0, *ids] for ids in episode],
            "trained": [[False] + [True] * len(ids) for ids in episode],
        }
        for episode in episodes
    ]
    batch, table = collate(examples, 0), torch.linspace(-2, -1, 11, requires_grad=True)
    log_probs = table[batch["input_ids"]] * trained_mask(batch)
    batch |= {"reward": REWARDS[batch["example"]], "reference": log_probs.detach() * 1.3}
    algorithm = ALGORITHMS[settings.name](settings, None)
    algorithm.learner = SimpleNamespace(log_probs=lambda _: log_probs.detach())
    batch = with_rollout_weights(algorithm.with_advantages(batch))
    algorithm.loss(settings, batch, Outputs({"log_probs": log_probs})).value.backward()
    return table.grad


@pytest.mark.parametrize("loss_type", ["dapo", "grpo", "dr_grpo", None])
def test_the_gradient_is_that_of_whole_episodes(loss_type):
    shared = {"graders": ["exact"], "group_size": 2, "beta": 0.5}
    settings = Rloo(name="rloo", **shared)
    if loss_type:
        settings = Grpo(name="grpo", loss_type=loss_type, **shared)
    expected = gradient(settings, WHOLE)
    assert expected[1:].abs().min() > 0
    torch.testing.assert_close(gradient(settings, SPLIT), expected)
