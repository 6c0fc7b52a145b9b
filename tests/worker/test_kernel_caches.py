import subprocess
import sys

import pytest
import torch

from worker.process.environment import stage_environment

MANY_SHAPES = """
import psutil, torch
from core.engine.kernels import onednn_product
weight, process = torch.ones(192, 128), psutil.Process()
onednn_product(torch.ones(900, 128), weight, None)
before = process.memory_info().rss
for rows in range(65, 800):
    onednn_product(onednn_product(torch.ones(rows, 128), weight, None), weight.T, None)
print(process.memory_info().rss - before)
"""


@pytest.mark.further
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_does_not_grow_with_each_new_number_of_rows():
    command = [sys.executable, "-c", MANY_SHAPES]
    grown = int(subprocess.check_output(command, env=stage_environment([])))
    assert grown < 200 * 2**20  # it is about 600 MiB with the libraries' own limits
