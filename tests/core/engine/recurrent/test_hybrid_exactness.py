"""Hybrid models on the fast path give the stock path's outputs and gradients."""

import functools

import numpy as np
import pytest
import torch

from core.engine.paths import StockPath
from core.engine.recurrent.segments import schedule
from core.engine.support import why_not_served
from core.engine.tree import PrefixTree
from core.models.heads import unwrapped
from core.models.parts import is_inside, towers
from tests.support.exactness import (
    assert_exact,
    assert_same_gradients,
    gradients,
    load,
    path_for,
    random_batch,
)
from tests.support.hybrid_exactness import SETTINGS
from tests.support.hybrids import UNPUBLISHED, lengthen_memory, shaped_batch, write_unpublished
from tests.support.rig import further

QUICK = ["qwen3.5", "lfm2.5", "nemotron3"]


@pytest.fixture(scope="module")
def hybrid(published, model_root):
    @functools.cache
    def folder(name):
        is_published = name not in UNPUBLISHED
        return published(name) if is_published else write_unpublished(model_root / name, name)

    def loaded(name, settings="lora"):
        model = load(folder(name), dtype=torch.float32, **SETTINGS[settings])
        unused = [*towers(unwrapped(model))]
        for part, parameter in unwrapped(model).named_parameters():
            parameter.requires_grad &= not is_inside(part, unused)
        return lengthen_memory(model)

    return loaded


@pytest.mark.parametrize("settings", ["full", "checkpointing", further("lora")])
@pytest.mark.parametrize(
    "family", [*QUICK, *map(further, ["qwen3.6-moe", "gemma4-e2b", *UNPUBLISHED])]
)
def test_each_family_is_exact_on_each_algorithms_batches(hybrid, family, settings):
    model = hybrid(family, settings)
    assert why_not_served(unwrapped(model), 1000) is None
    for shape in ("sft", "dpo", "grpo"):
        assert_exact(model, shaped_batch(shape))


@pytest.mark.parametrize("family", ["qwen3.5", further("lfm2.5"), further("nemotron3")])
def test_any_shape_of_tree_is_exact(hybrid, family):
    model = hybrid(family)
    path = path_for(model)
    for seed in range(15):
        assert_exact(model, random_batch(seed, rows=1 + seed, longest=[3, 12, 90][seed % 3]), path)


def test_two_passes_keep_their_own_trees_until_one_backward_pass(hybrid):
    model, found = hybrid("qwen3.5", "checkpointing"), []
    for path in (path_for(model), StockPath()):
        with path.training(model):
            loss = sum(path.predict(model, random_batch(seed)).log_probs.sum() for seed in (1, 2))
            found.append(gradients(model, loss))
    assert_same_gradients(*found)


def test_the_models_own_forward_pass_is_unchanged_inside_the_fast_path(hybrid):
    model, ids = hybrid("nemotron3"), random_batch(1)["input_ids"]
    before, path = model(ids).logits, path_for(model)
    mixer_alone = unwrapped(model).model.layers[0].mixer
    states = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(0))
    expected = mixer_alone(states)
    with path.training(model):
        torch.testing.assert_close(mixer_alone(states), expected)
    assert model(ids).logits.equal(before)


def test_a_groups_prompt_is_scanned_once_though_its_completions_begin_alike():
    prompt = list(range(100))
    ends = [[7, 8, 9][:alike] + [200 + row] * 30 for row, alike in enumerate([0, 1, 2, 3, 3])]
    tree = PrefixTree.of([np.array(prompt + end) for end in ends])
    plan = schedule(tree, torch.device("cpu"), packed=True)
    [[first], [second]] = plan.levels
    assert first.starts.tolist() == [0, 100] and second.parents.tolist() == [0] * 5
    assert len(plan.nodes) == 100 + sum(map(len, ends)) and not len(plan.padding)


def test_one_long_row_does_not_pad_the_short_ones_to_its_length():
    rows = [np.full(length, row) for row, length in enumerate([4000, *range(50, 130)])]
    tree = PrefixTree.of(rows)
    assert len(schedule(tree, torch.device("cpu")).nodes) < 1.15 * len(tree)
