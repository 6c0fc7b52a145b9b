import signal
import socket
import subprocess

import httpx
import psutil
import pytest

from tests.support.processes import all_gone
from tests.support.rig import assert_same_weights
from tests.support.servers import wait_for
from tests.support.stack import TUNERY, Stack

LONG = {"training": {"max_steps": 200, "checkpoint_every": 20}, "lora": {"dropout": 0.1}}


@pytest.mark.further
def test_a_job_outlives_a_stop_a_kill_a_freeze_and_a_hang_with_the_same_weights(
    tmp_path, model_root, spec
):
    # A repository with packages of the service's names must not shadow them.
    for name in ("api", "core", "worker"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    with Stack(tmp_path, model_root, TUNERY_LEASE_SECONDS="4", TUNERY_STALL_SECONDS="5") as stack:
        stack.start("serve")
        given = spec(stack, **LONG)
        straight, disturbed = (
            stack.submit(given),
            stack.submit(given | {"resources": {"priority": "high"}}),
        )
        stack.post(f"/jobs/{straight}/cancel")

        stack.wait_for_step(disturbed, 3)
        processes = stack.descendants()
        with stack.http.stream("GET", f"/jobs/{disturbed}/events?stream=true"):
            assert stack.stop("serve") == 0
        all_gone(processes)

        stack.start("api")
        stopped = stack.get(f"/jobs/{disturbed}")
        saved = stack.items(disturbed, "checkpoints")[-1]["step"]
        assert (stopped["status"], stopped["progress"]["step"]) == ("queued", saved)

        stack.start("worker").wait_for_step(disturbed, saved + 25)
        processes = psutil.Process(stack.processes["worker"].pid).children(recursive=True)
        stack.processes["worker"].kill()
        all_gone(processes)
        lost = stack.wait(disturbed, lambda job: job["status"] == "queued")

        stack.start("worker").wait_for_step(disturbed, lost["progress"]["step"] + 5)
        processes = stack.stage_processes()
        for frozen in (stack.processes["worker"], *processes):
            frozen.send_signal(signal.SIGSTOP)
        all_gone(processes)
        stack.processes["worker"].send_signal(signal.SIGCONT)

        stack.wait(
            disturbed, lambda job: (job["attempts"], job["progress"]["stage"]) == (4, "training")
        )
        stack.wait_for_step(disturbed, stack.items(disturbed, "checkpoints")[-1]["step"] + 25)
        [hung] = stack.stage_processes()
        hung.send_signal(signal.SIGSTOP)

        assert stack.succeed(disturbed)["attempts"] == 5
        assert "and was ended" in stack.events(disturbed, "status")[-3]["message"]
        straight = stack.succeed(stack.submit(given))["id"]
        assert_same_weights(*(stack.artifact_path(job, "adapter") for job in (straight, disturbed)))
        curves = [
            [(m["step"], m["loss"]) for m in stack.items(job, "metrics")]
            for job in (straight, disturbed)
        ]
        assert curves[0] == curves[1]
        kept = sorted(path.name for path in (stack.home / "jobs" / disturbed).glob("attempt-*/*"))
        assert kept == ["checkpoint-180", "checkpoint-200"]


def test_a_job_is_submitted_and_runs_while_the_broker_is_down(apart, spec):
    apart.redis.stop()
    try:
        apart.succeed(apart.submit(spec(apart)))
    finally:
        apart.redis.start()


@pytest.mark.further
def test_the_first_start_makes_a_private_key_that_lasts_until_its_file_is_deleted(tmp_path):
    with Stack(tmp_path) as stack:
        key_file = stack.start("api").home / "admin.key"
        key = key_file.read_text().strip()
        for private in ("admin.key", "tunery.db", "broker.db", "files"):
            assert (stack.home / private).stat().st_mode & 0o077 == 0
        assert (
            key not in stack.output("api")
            and key.encode() not in (stack.home / "tunery.db").read_bytes()
        )
        assert stack.stop("api") == 0
        (stack.home / "broker.db").write_bytes(b"a broker's file is disposable" * 100)
        assert key in stack.start("api", "--show-key").output("api")
        stack.stop("api")
        key_file.unlink()
        stack.start("api").get("/jobs")
        old = httpx.get(f"{stack.url}/v1/jobs", headers={"Authorization": f"Bearer {key}"})
        assert old.status_code == 401


@pytest.mark.further
def test_a_plan_needs_a_worker_and_a_slow_one_is_fetched_later(tmp_path, model_root, spec):
    with Stack(tmp_path, model_root, TUNERY_PLAN_WAIT_SECONDS="0") as stack:
        given = spec(stack.start("api"))
        refused = stack.http.post("/plans", json=given)
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "no_worker")
        waiting = stack.submit(given)
        assert stack.http.delete(f"/files/{given['data']['train']}").status_code == 409

        accepted = stack.start("worker").http.post("/plans", json=given)
        assert accepted.status_code == 202
        path = accepted.headers["location"].removeprefix("/v1")
        wait_for(lambda: stack.http.get(path).status_code != 202, "the plan")
        assert stack.get(path)["rows"]["read"] == stack.client().plan(given).rows.read == 100
        stack.succeed(waiting)
        assert len(stack.get("/jobs")["data"]) == 1


@pytest.mark.further
def test_a_bad_setting_stops_serve_with_its_cause(tmp_path):
    def refusal(*arguments, **settings):
        environment = Stack(tmp_path, **settings).environment
        command = [*TUNERY, "serve", "--port", "0", *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        return done.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another --port" in refusal("--port", str(taken.getsockname()[1]))
    assert "TUNERY_TIME_SLICE_SECONDS" in refusal(TUNERY_TIME_SLICE_SECONDS="0")
    assert "There is no GPU '99'" in refusal("--devices", "99")
    assert "TUNERY_DATABASE_URL must start" in refusal(TUNERY_DATABASE_URL="mysql://box/db")
    assert "TUNERY_LEASE_SECONDS" in refusal(TUNERY_LEASE_SECONDS="soon")
