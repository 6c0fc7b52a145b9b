"""Hybrid models on a GPU, with flash-linear-attention's real kernels."""

import pytest
import torch

from core.engine import attention
from core.engine.paths import FastPath, StockPath
from core.models.delta_kernels import settle_delta_kernels
from tests.support.exactness import gradients, load
from tests.support.hybrid_exactness import SETTINGS
from tests.support.hybrids import lengthen_memory, shaped_batch

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.mark.parametrize("shape", ["sft", "dpo", "grpo"])
@pytest.mark.parametrize("family", ["qwen3.5", "lfm2.5", "nemotron3"])
def test_shared_state_rounds_no_worse_than_the_stock_path(published, family, shape):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere or newer")

    def gradient(path, dtype, device):
        model = lengthen_memory(load(published(family), dtype=dtype, **SETTINGS["checkpointing"]))
        batch = {name: tensor.to(device) for name, tensor in shaped_batch(shape).items()}
        assert settle_delta_kernels(model.to(device), "bfloat16") is None
        with path.training(model):
            with torch.autocast(device, torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss = path.predict(model, batch).log_probs.sum()
            return torch.cat([g.flatten().cpu() for g in gradients(model, loss).values()])

    exact = gradient(StockPath(), torch.float32, "cpu")
    paths = StockPath(), FastPath(attention.VARLEN)
    stock, fast = (gradient(path, torch.bfloat16, "cuda") for path in paths)
    assert (fast - exact).norm() < 2 * (stock - exact).norm()
