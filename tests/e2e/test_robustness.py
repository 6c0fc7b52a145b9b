"""Short, seeded runs of the crash drill, of a crowd, and of generated requests."""

import asyncio
import os
import subprocess
import sys

import pytest

from tests.support.crash_drill import drill
from tests.support.crowd import crowd
from tests.support.stack import Stack

pytestmark = pytest.mark.slow
EXAMPLES = os.environ.get("SCHEMATHESIS_EXAMPLES", "10")  # for each route
CHECKS = "not_a_server_error," + ",".join(
    f"{part}_conformance" for part in ("status_code", "content_type", "response_schema")
)


@pytest.mark.parametrize(("kind", "faults"), [("embedded", 4), ("apart", 6)])
def test_no_fault_loses_doubles_or_changes_a_job(tmp_path, kind, faults):
    assert drill(kind, tmp_path, jobs=2, faults=faults, seed=0) == []


@pytest.fixture(scope="module")
def stack(tmp_path_factory, model_root):
    settings = {"HF_HUB_OFFLINE": "1", "TUNERY_PLAN_WAIT_SECONDS": "0"}
    with Stack(tmp_path_factory.mktemp("robust"), model_root, **settings) as stack:
        yield stack.start("serve")


def job_of(steps, tiny):
    data = {"train": {"sample": "tickets"}, "max_rows": 20}
    return {"model": str(tiny()), "data": data, "training": {"max_steps": steps}}


def test_a_crowd_of_pollers_and_streams_sees_no_error(stack, tiny):
    job_id = stack.wait_for_step(stack.submit(job_of(10**6, tiny)), 1)["id"]
    assert asyncio.run(crowd(stack, job_id, pollers=200, streams=100, rounds=3)) == []


def test_generated_requests_get_no_5xx_and_no_answer_outside_the_schema(stack, tiny, tmp_path):
    job_id = stack.succeed(stack.submit(job_of(2, tiny)))["id"]
    stack.post("/users", json={"name": "ada"})
    existing = {
        "job_id": job_id,
        "model": job_id,
        "file_id": stack.upload(b"rows"),
        "checkpoint_id": stack.items(job_id, "checkpoints")[0]["id"],
        "key_id": stack.post("/keys", json={})["id"],
        "worker_id": stack.get("/workers")["data"][0]["id"],
        "name": "adapter",
        "file": "README.md",
        "plan_id": stack.http.post("/plans", json=job_of(2, tiny)).json()["id"],
        "user": "ada",
    }
    config = "".join(f'"path.{name}" = "{value}"\n' for name, value in existing.items())
    for parameters, options in (
        (config, ["--exclude-method", "DELETE", "--phases", "fuzzing"]),
        ("", ["--include-path-regex", r"\{", "--phases", "fuzzing"]),
    ):
        (tmp_path / "schemathesis.toml").write_text(f"[parameters]\n{parameters}")
        options += ["--header", f"Authorization: {stack.http.headers['authorization']}"]
        options += ["--checks", CHECKS, "--seed", "1", "--max-examples", EXAMPLES]
        options += ["--suppress-health-check", "all", "--no-shrink"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{stack.url}/openapi.json"]
        done = subprocess.run([*command, *options], cwd=tmp_path, capture_output=True, text=True)
        print(done.stdout, done.stderr)
        assert done.returncode == 0 and " passed" in done.stdout
    stack.get("/jobs")  # had the key been revoked, every answer would have been a 401
