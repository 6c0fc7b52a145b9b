"""The figure for how much of a fine-tune an export has kept."""

import pytest
import torch

from core.export.survival import survived
from core.models.probe import mean_kl
from tests.support.families.jobs import finished


def test_the_figure_is_the_share_of_a_small_update_that_was_kept():
    generator = torch.Generator().manual_seed(0)
    start, update = torch.randn(2, 50, 300, generator=generator).double()
    trained = start + 0.05 * update
    for kept in (0, 0.31, 1):
        kl_export = mean_kl(trained, start + kept * 0.05 * update)
        assert survived(kl_export, mean_kl(trained, start)) == pytest.approx(kept, abs=0.01)
    assert survived(2, 1) == 0 and survived(0, 0) is None


@pytest.mark.further
def test_a_bfloat16_merge_warns_that_it_rounded_a_small_update_away(rig, published):
    settings = {"export_dtype": "bfloat16", "training": {"learning_rate": 1e-5}}
    adapter, merged = finished(rig, published("qwen3"), **settings).report.checks
    assert adapter.survived > 0.95 and adapter.warning is None
    assert merged.survived < 0.5 and '"export_dtype": "float32"' in merged.warning
