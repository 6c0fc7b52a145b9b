"""A job on two CPU slots, through the real service."""

import psutil
import pytest

from tests.rig import assert_same_weights
from tests.servers import wait_for
from tests.stack import Stack
from tests.tiny import echo_rows, jsonl

pytestmark = pytest.mark.slow


def test_a_sharded_job_survives_a_pause_and_a_killed_rank(tmp_path, model_root, tiny):
    with Stack(tmp_path, model_root) as stack:
        stack.start("serve", "--slots", "2")
        spec = {
            "model": str(tiny()),
            "data": {"train": stack.upload(jsonl(echo_rows(100)))},
            "lora": None,
            "training": {"max_steps": 60, "learning_rate": 1e-3},
            "resources": {"devices": 2, "strategy": "sharded"},
        }
        undisturbed, disturbed = stack.succeed(stack.submit(spec))["id"], stack.submit(spec)
        stack.wait_for_step(disturbed, 2)
        stack.post(f"/jobs/{disturbed}/pause")
        paused = stack.wait(disturbed, lambda job: job["status"] == "paused")
        stack.post(f"/jobs/{disturbed}/resume")
        stack.wait_for_step(disturbed, paused["progress"]["step"] + 2)
        ranks = [p for p in stack.stage_processes() if p.parent() in stack.stage_processes()]
        assert len(ranks) == 2
        ranks[1].kill()
        assert stack.succeed(disturbed)["attempts"] == 3
        wait_for(lambda: not any(psutil.pid_exists(rank.pid) for rank in ranks), "the ranks to end")
        assert_same_weights(*(stack.artifact_path(j, "merged") for j in (undisturbed, disturbed)))
