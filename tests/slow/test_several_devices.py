import psutil
import pytest

from tests.service.test_lifecycle import all_gone
from tests.stack import Stack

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
