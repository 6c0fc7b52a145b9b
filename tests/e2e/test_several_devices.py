import psutil
import pytest

from tests.support.processes import all_gone
from tests.support.rig import assert_same_weights
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl

pytestmark = pytest.mark.slow


def test_a_job_takes_both_slots_and_its_ranks_die_with_their_worker(tmp_path, model_root, tiny):
    with Stack(tmp_path, model_root, HF_HUB_OFFLINE="1") as stack:
        stack.start("api").start("worker", "--slots", "2")
        spec = {
            "model": str(tiny()),
            "data": {"train": {"sample": "tickets"}, "max_rows": 20},
            "training": {"max_steps": 10**6},
            "resources": {"devices": 2},
        }
        job_id = stack.wait_for_step(stack.submit(spec), 1)["id"]
        [worker] = stack.get("/workers")["data"]
        assert [device["job_ids"] for device in worker["devices"]] == [[job_id]] * 2
        processes = psutil.Process(stack.processes["worker"].pid).children(recursive=True)
        assert len(stack.stage_processes()) >= 3  # the stage, and a rank for each device
        stack.processes["worker"].kill()
        all_gone(processes)
        stack.wait_for_status(job_id, "queued")


def test_a_sharded_job_survives_a_pause_and_a_killed_rank(tmp_path, model_root, tiny):
    with Stack(tmp_path, model_root) as stack:
        stack.start("serve", "--slots", "2")
        spec = {
            "model": str(tiny()),
            "data": {"train": stack.upload(jsonl(echo_rows(100)))},
            "lora": None,
            "training": {"max_steps": 40, "learning_rate": 1e-3},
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
        all_gone(ranks)
        assert_same_weights(*(stack.artifact_path(j, "merged") for j in (undisturbed, disturbed)))
