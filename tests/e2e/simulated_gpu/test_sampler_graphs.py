"""The sampler's CUDA graphs, on a simulated card."""

import pytest
import torch

from tests.support import sampling
from tests.support.simulated_cuda.cards import Card
from tests.support.simulated_cuda.process import on_cards

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.further, pytest.mark.xdist_group("cards")]


@pytest.mark.parametrize(
    "family, dtype, most",
    [("qwen3.5", "float32", 1e-4), ("gemma4-e2b", "float32", 1e-4), ("llama3.1", "bfloat16", 0.1)],
)
def test_most_steps_are_replays_with_the_models_own_probabilities(published, family, dtype, most):
    card, folder = Card(), published(family)
    gap, notices, passes = on_cards([card], sampling.sample_on_gpu, folder, getattr(torch, dtype))
    assert gap < most and notices == []
    assert card.calls["graph_replay"] > 0 and passes < sampling.UNEQUAL.max_new_tokens


@pytest.mark.parametrize(
    "fault, reason, replays",
    [
        (sampling.read_a_value_in_each_step, "waits for values from the GPU", 0),
        (sampling.change_what_a_capture_records, "its replay differs from the eager step", 1),
    ],
    ids=["sync", "difference"],
)
def test_a_graph_that_fails_its_probe_is_not_used(published, fault, reason, replays):
    card, arguments = Card(), (published("qwen3.5"), torch.float32, fault)
    gap, [notice], _ = on_cards([card], sampling.sample_on_gpu, *arguments)
    assert gap < 1e-4 and reason in notice
    assert card.calls["graph_replay"] == replays


def test_a_step_waits_for_the_card_once(tiny):
    assert on_cards([Card()], sampling.syncs_of_ten_more_tokens, tiny()) == 10
