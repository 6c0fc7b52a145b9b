"""Masked diffusion on a GPU, through the real service."""

import pytest

from tests.support.diffusion_checkpoints import CONFIGS, make_published
from tests.support.tiny import make_encoder

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.mark.parametrize(
    "family, settings",
    [
        ("llada", {"dtype": "bfloat16", "quantization": "nf4"}),
        ("llada-moe", {"dtype": "bfloat16"}),
        ("dream", {"dtype": "float16"}),
        ("modernbert", {"dtype": "bfloat16", "lora": None}),
    ],
    ids=str,
)
def test_diffusion_trains_checks_and_samples_in_16_bits(gpu, family, settings):
    folder = gpu.folder / family
    if family in CONFIGS:
        make_published(folder, family)
    else:
        make_encoder(folder, family, mask=True)
    spec = {
        "model": str(folder),
        "algorithm": "diffusion",
        "data": {"train": gpu.file_id},
        "training": {"max_steps": 24, "learning_rate": 4e-3},
    }
    report = gpu.get(f"/jobs/{gpu.succeed(gpu.submit(spec | settings))['id']}/report")
    assert report["verdict"] == "better" and report["answers"]
    assert all(check["conclusive"] and check["device"] == "cuda:0" for check in report["checks"])
