import os

import pytest

from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl

SETTABLE_CLOCK = """
import os, time
real = time.time
time.time = lambda: real() + 3600 * os.path.exists({flag!r})
"""


@pytest.mark.slow
def test_a_job_runs_on_when_the_clock_jumps_an_hour(tmp_path, model_root, tiny):
    flag, startup = tmp_path / "an-hour-later", tmp_path / "startup"
    startup.mkdir()
    (startup / "sitecustomize.py").write_text(SETTABLE_CLOCK.format(flag=str(flag)))
    path = os.pathsep.join(filter(None, [str(startup), os.environ.get("PYTHONPATH")]))
    with Stack(tmp_path, model_root, PYTHONPATH=path, TUNERY_LEASE_SECONDS="8") as stack:
        stack.start("serve")
        spec = {
            "model": str(tiny()),
            "data": {"train": stack.upload(jsonl(echo_rows(40)))},
            "training": {"max_steps": 10**6, "batch_size": 4},
            "resources": {"time_limit_seconds": 1000},
        }
        job_id = stack.submit(spec)
        stack.wait_for_step(job_id, 1)
        before = stack.get(f"/jobs/{job_id}")["device_seconds"]
        flag.touch()
        job = stack.wait(job_id, lambda job: before + 12 < job["device_seconds"] < 1000)
        assert (job["status"], job["attempts"]) == ("running", 1)
        assert not stack.events(job_id, "stopping")
