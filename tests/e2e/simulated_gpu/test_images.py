"""Jobs with images on simulated cards, in bfloat16."""

import pytest

from tests.support.image_jobs import GRPO, colour_rows
from tests.support.simulated_cuda.cards import Card
from tests.support.simulated_cuda.process import on_cards
from tests.support.simulated_jobs import warnings

pytestmark = [pytest.mark.simulated_gpu, pytest.mark.further, pytest.mark.xdist_group("cards")]
LAYERS = {"devices": 2, "strategy": "layers"}


def all_stages(run):
    return run.train().export().evaluate().check()


@pytest.mark.parametrize(
    "family, kind, tower, spec",
    [
        ("qwen3.5", "grpo", False, {"algorithm": GRPO}),
        ("gemma4-e2b", "sft", True, {"resources": LAYERS, "evaluation": {"max_new_tokens": 2}}),
    ],
    ids=["grpo", "tower-on-two-cards"],
)
def test_no_tensor_of_an_image_is_left_on_another_device(rig, published, family, kind, tower, spec):
    rig.use(*[Card(), Card(uuid="GPU-1")][: 1 + tower])
    training = {"max_steps": 2, "batch_size": 2, "train_vision_tower": tower}
    rows, data = colour_rows(6, kind), {"eval_fraction": 0.34}
    run = rig.prepare(published(family), rows, data=data, training=training, **spec)
    run = on_cards(rig.cards, all_stages, run)
    assert run.report.error is None and run.report.swapped_images.rows == 2
    assert all(check.kl_with_image is not None for check in run.report.checks)
    assert not {"fast_path", "sampler"} & warnings(run).keys()
