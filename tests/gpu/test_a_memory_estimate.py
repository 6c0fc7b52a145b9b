"""Early by name: NVML counts all memory on the card, and later tests start CUDA in this process."""

import pytest

from tests.support.memory_cases import MOST_OVER, MOST_UNDER, Case, measure

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]


def test_the_estimate_is_near_the_peak(tmp_path):
    cases = [
        Case("qwen3-0.6b", "lora", 1024, 2, False),
        Case("qwen3-0.6b", "qlora", 2048, 4, True),
        Case("qwen3-0.6b", "full", 512, 2, False),
    ]
    ratios = [estimate / peak for _, estimate, peak in measure(cases, "cuda", tmp_path)]
    assert len(ratios) == 3 and all(MOST_UNDER <= ratio <= MOST_OVER for ratio in ratios), ratios
