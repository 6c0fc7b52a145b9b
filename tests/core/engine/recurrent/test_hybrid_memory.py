"""The memory estimate's trace matches what a recurrent layer keeps on the fast path."""

import pytest
import torch

from core.engine.patching import applied
from core.engine.recurrent.stand_ins import TREE_ARGUMENT, TreeIndices, stand_ins
from core.engine.tree import PrefixTree, unpadded
from core.sizing.shape import Shape
from tests.support.exactness import load
from tests.support.hybrids import shaped_batch
from tests.support.rig import further


def kept_bytes(model, tree):
    """Returns the bytes that the first layer has allocated and not freed after its forward pass."""
    states = torch.ones(1, len(tree), 64, requires_grad=True)
    options = {"position_embeddings": None, TREE_ARGUMENT: TreeIndices(tree)}
    layer = model.get_decoder().layers[0]
    with applied(stand_ins(model)):
        layer(states, **options)  # makes the tree's indices, which all layers share
        with torch.profiler.profile(profile_memory=True) as profile:
            output = layer(states, **options)
    assert output.requires_grad
    return sum(event.self_cpu_memory_usage for event in profile.events())


@pytest.mark.parametrize("family", ["qwen3.5", further("nemotron3"), further("lfm2.5")])
def test_the_trace_finds_what_a_layer_keeps_on_any_algorithms_tree(published, family):
    model = load(published(family), lora=False, dtype=torch.float32).requires_grad_(False)
    with torch.device("meta"):
        activations = Shape.of(type(model)(model.config)).activations
    fast, stock = (
        activations.layers(trains_weights=False, is_fast=way)[0].kept.bytes(4)
        for way in (True, False)
    )
    if family != "lfm2.5":  # it has no scan to compute again
        assert fast < 0.7 * stock
    for shape in ("sft", "dpo", "grpo"):
        batch = shaped_batch(shape)
        tree = PrefixTree.of(unpadded(batch["input_ids"], batch["attention_mask"]))
        assert kept_bytes(model, tree) / len(tree) == pytest.approx(fast, rel=0.15)
