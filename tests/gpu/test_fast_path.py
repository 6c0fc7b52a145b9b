"""The fast path's kernels on a GPU, against the stock path in the same precision."""

import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from core.engine import attention
from core.engine.paths import FastPath, StockPath
from tests.support.exactness import assert_exact, gradients, load, random_batch
from tests.support.tiny import FAMILIES

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def on_gpu(batch):
    return {name: tensor.cuda() for name, tensor in batch.items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_blocks_are_exact_in_float32(tiny, family):
    assert_exact(load(tiny(family), checkpointing=True).cuda(), on_gpu(random_batch(1)))


@pytest.mark.parametrize("rows", [3, 8])
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_the_variable_length_kernel_rounds_no_worse_than_the_stock_path(tiny, family, rows):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("needs Ampere or newer")
    batch = on_gpu(random_batch(1, rows=rows))

    def gradient(path, dtype):
        model = load(tiny(family), dtype=dtype).cuda()
        with path.training(model):
            with torch.autocast("cuda", torch.bfloat16, enabled=dtype == torch.bfloat16):
                loss = path.predict(model, batch).log_probs.sum()
            return torch.cat([g.flatten() for g in gradients(model, loss).values()])

    exact, stock = (gradient(StockPath(), dtype) for dtype in (torch.float32, torch.bfloat16))
    with patch.object(
        attention.varlen, "varlen_attn", wraps=attention.varlen.varlen_attn
    ) as kernel:
        fast = gradient(FastPath(attention.VARLEN), torch.bfloat16)
    assert kernel.called and (fast - exact).norm() < 2 * (stock - exact).norm()


def test_the_benchmark_runs():
    command = [sys.executable, "-m", "benchmarks.speed", "--shape", "llama-1b", "--steps", "2"]
    command += ["--only", "sft", "dpo", "grpo", "--defaults"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(printed)
    assert printed.count("| TRL at its defaults |") == 3
