"""`tunery doctor --self-test`, on the CPU."""

import json
import os
import subprocess

import pytest

from tests.support.stack import TUNERY

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def self_test(folder, devices):
    box = {"TMPDIR": str(folder), "TUNERY_HOME": str(folder / "the-teams")}
    command = [*TUNERY, "doctor", "--self-test", "--devices", devices, "--json"]
    return subprocess.run(command, env=os.environ | box, capture_output=True, text=True)


def test_every_case_passes_with_its_figures_and_nothing_is_left(tmp_path):
    done = self_test(tmp_path, "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    tests = {test["name"]: test for test in json.loads(done.stdout)["tests"]}
    assert list(tests) == ["LoRA", "QLoRA", "DPO", "GRPO", "resume", "export"]
    for test in tests.values():
        assert test["ok"] and 0.5 < test["peak_memory_bytes"] / test["estimated_memory_bytes"] < 1.5
    assert all(tests[name]["tokens_per_second"] > 0 for name in ("LoRA", "QLoRA", "DPO", "GRPO"))
    assert not [*tmp_path.glob("tunery-self-test-*"), *tmp_path.glob("the-teams")]


def test_a_box_that_cannot_start_a_worker_fails_with_the_cause(tmp_path):
    done = self_test(tmp_path, "99")
    assert done.returncode == 1 and "There is no GPU '99'" in done.stdout + done.stderr
