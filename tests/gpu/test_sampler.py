"""The sampler's CUDA graphs on a real GPU."""

import pytest
import torch

from tests.support import sampling

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


@pytest.mark.parametrize("dtype, most", [("float32", 1e-3), ("float16", 0.1)])
@pytest.mark.parametrize("family", ["llama3.1", "qwen3.5", "gemma4-e2b"])
def test_most_steps_are_replays_with_the_models_own_probabilities(published, family, dtype, most):
    gap, notices, passes = sampling.sample_on_gpu(published(family), getattr(torch, dtype))
    assert gap < most and notices == []
    assert passes < sampling.UNEQUAL.max_new_tokens


def test_a_mixture_of_experts_is_right_with_or_without_a_graph(published):
    gap, notices, _ = sampling.sample_on_gpu(published("gpt-oss-bf16"))
    assert gap < 1e-3 and all("CUDA graph" in notice for notice in notices)


@pytest.mark.parametrize(
    "fault, reason",
    [
        (sampling.read_a_value_in_each_step, "waits for values from the GPU"),
        (sampling.change_what_a_capture_records, "its replay differs from the eager step"),
    ],
    ids=["sync", "difference"],
)
def test_a_graph_that_fails_its_probe_is_not_used(tiny, fault, reason):
    gap, [notice], _ = sampling.sample_on_gpu(tiny(), torch.float32, fault)
    assert gap < 1e-3 and reason in notice


def test_a_step_waits_for_the_gpu_once(tiny):
    assert sampling.syncs_of_ten_more_tokens(tiny()) == 10
