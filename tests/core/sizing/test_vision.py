import pytest
import torch

from core.models.vision import named_by
from core.sizing.vision import Tower
from core.spec.data_summary import ImageSummary
from tests.support.image_jobs import PlainModel
from tests.support.images import drawn


@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-31b", "ministral3-bf16"])
def test_the_estimate_is_near_what_a_trained_tower_keeps(published, family):
    plain = PlainModel(published(family))
    backbone, inputs = plain.model.model, plain.inputs([drawn(size=(256, 256))])
    image = named_by(backbone.get_image_features, inputs)
    weights = {weight.untyped_storage().data_ptr() for weight in backbone.parameters()}
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        [features] = backbone.get_image_features(**image, return_dict=True).pooler_output
    kept = sum(size for address, size in saved.items() if address not in weights)
    tower = Tower.of(plain.model, image, ImageSummary(most_tokens=len(features)), trains=True)
    assert 0.8 < tower.kept_bytes(4, len(features), checkpointing=False) / kept < 1.5
