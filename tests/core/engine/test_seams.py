"""Fails when a private part of a library that Tunery leans on has moved."""

import inspect
import os
import subprocess
import sys

import kernels
import pytest
from trl.trainer import utils

from core.models.hub_kernels import UNUSED_KERNEL


def test_the_output_head_scores_trained_positions_only_in_small_tiles(rig, tiny, monkeypatch):
    calls, apply = [], utils._ChunkedLogProbFunction.apply
    monkeypatch.setattr(
        utils._ChunkedLogProbFunction, "apply", lambda *given: calls.append(given) or apply(*given)
    )
    training = {"max_steps": 1, "batch_size": 40, "micro_batch_tokens": 10**6, "fast_path": False}
    run = rig.prepare(tiny(), data={"eval_fraction": 0.0}, training=training).train()
    assert (len(calls[-1][0]), calls[-1][5]) == (run.plan.tokens.trained, 2048)


def test_qlora_trains_on_a_cpu_with_bfloat16_instructions(rig, tiny, monkeypatch):
    """There bitsandbytes would repack its weights, at the first evaluation, for inference only."""
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    report = rig.run(tiny(), quantization="nf4").report
    assert report.held_out.after < report.held_out.before - 1


def test_the_kernel_that_bitsandbytes_would_fetch_on_import_is_not_asked_for(monkeypatch):
    from bitsandbytes.backends.cpu import ops

    assert f'"{UNUSED_KERNEL}"' in inspect.getsource(ops)
    monkeypatch.setattr("core.models.hub_kernels._get_kernel", lambda name, version: name)
    with pytest.raises(ImportError, match="USE_HUB_KERNELS is off"):
        kernels.get_kernel("another/kernel", version=1)
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    assert kernels.get_kernel("another/kernel", version=1) == "another/kernel"
    with pytest.raises(ImportError, match="does not use"):
        kernels.get_kernel(UNUSED_KERNEL, version=1)


BESIDE_A_GPU = """
import os, sys, traceback, torch

def start_cuda():
    traceback.print_stack()
    os._exit(1)  # an exception might be caught

torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 1
torch.cuda._lazy_init = start_cuda

import transformers
from worker.process import forkserver

forkserver._warm_up()
print("bitsandbytes" in sys.modules, transformers.is_bitsandbytes_available())
"""


@pytest.mark.further
def test_no_import_of_the_fork_server_starts_cuda():
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "0", "HF_HUB_OFFLINE": "1"}
    command = [sys.executable, "-c", BESIDE_A_GPU]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "False True\n"), done.stderr
