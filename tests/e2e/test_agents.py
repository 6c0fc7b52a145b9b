"""Multi-turn RL with tools in a user's own process, through the real service."""

import json
import os
import runpy
import subprocess
import uuid

import pytest
from playwright.sync_api import expect

import tunery
from tests.support.agents import ROWS, TOOL_FILE, agent_algorithm, make_agent
from tests.support.browser import chromium, visits
from tests.support.rig import assert_same_weights
from tests.support.stack import TUNERY
from tests.support.tiny import jsonl

pytestmark = pytest.mark.further
STEPS, EPISODES = 10, 4 * 8
KILLED_TOOL_FILE = "import itertools, os\ncalls = itertools.count()\n" + TOOL_FILE.replace(
    "return CONTENTS[box]", "return CONTENTS[box] if next(calls) < 70 else os.kill(os.getpid(), 9)"
)


def train_by_command(user, model, folder):
    key = user.http.headers["authorization"].removeprefix("Bearer ")
    arguments = ["train", model, "boxes.jsonl", "--algorithm", "grpo", "--grader", "exact"]
    arguments += ["--environment", "boxes=killed.py", "--no-plan"]
    arguments += ["--max-steps", STEPS, "--batch-size", 4, "--lr", 2e-3]
    for setting in (
        *("algorithm.max_new_tokens=12", "algorithm.environment.max_turns=3"),
        *("data.eval_fraction=0.3", "evaluation.general_text=false", "evaluation.max_rows=30"),
    ):
        arguments += ["--set", setting]
    environment = os.environ | {"TUNERY_URL": user.url, "TUNERY_API_KEY": key}
    command = [*TUNERY, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, timeout=900)


def test_a_tiny_model_learns_to_call_a_tool_for_what_it_cannot_know(embedded, model_root, tmp_path):
    user = embedded.as_new_user(f"u{uuid.uuid4().hex}")
    client = user.client()
    (tmp_path / "boxes.jsonl").write_bytes(jsonl(ROWS))
    (tmp_path / "killed.py").write_text(KILLED_TOOL_FILE)
    (tmp_path / "boxes.py").write_text(TOOL_FILE)
    tools = runpy.run_path(str(tmp_path / "boxes.py"))["TOOLS"]

    killed = train_by_command(user, make_agent(model_root / "agent"), tmp_path)
    assert killed.returncode == -9, killed.stderr
    [job_id] = [job["id"] for job in user.get("/jobs")["data"] if not job["shared"]]
    waiting = user.wait(job_id, lambda job: job["status"] == "queued")
    assert 0 < waiting["progress"]["step"] < STEPS
    assert "--environment boxes=FILE" in waiting["queue"]["reason"]["message"]
    spec = waiting["submitted_spec"]
    assert spec["algorithm"]["environment"]["tools"] == tunery.environment_tools(tools)

    both = client.serve_graders([job_id, client.submit(spec)], environments={"boxes": tools})
    assert [(job.status, job.attempts) for job in both] == [("succeeded", 2), ("succeeded", 1)]
    assert_same_weights(*(user.artifact_path(job.id, "adapter") for job in both))

    reward = user.get(f"/jobs/{job_id}/report")["measures"]["reward"]
    steps = [step for step in user.items(job_id, "metrics") if step.get("sampler_gap") is not None]
    # The sum of the gaps over all turns bounds each token's log of its first importance ratio.
    sums = [step["sampler_gap"] * step["completion_tokens"] * EPISODES for step in steps]
    print(json.dumps({"reward": reward, "largest_sum_of_gaps": max(sums)}))  # for benchmarks.md
    assert len(sums) == STEPS and max(sums) < 1e-3
    assert steps[0]["tool_calls"] < 0.6 and steps[-1]["tool_calls"] > 0.9
    assert reward["before"] < 0.6 and reward["after"] > 0.85 and reward["verdict"] == "better"

    samples = user.get(f"/jobs/{job_id}/samples", step=STEPS)["data"]
    assert [turn["role"] for turn in samples[0]["turns"]] == ["assistant", "tool", "assistant"]
    with chromium() as browser, visits(browser) as visit:
        page = visit(user, f"jobs/{job_id}?tab=samples")
        turns = [turn["content"] for sample in samples for turn in sample["turns"]]
        expect(page.locator(".episode .verbatim")).to_have_text(turns)
        expect(page.locator(".episode .tool h3").first).to_have_text("Tool: look_in")


def test_an_environment_that_does_not_fit_its_job_fails_before_it_queues(
    embedded, model_root, spec
):
    user = embedded.as_new_user(f"u{uuid.uuid4().hex}")
    client, algorithm = user.client(), agent_algorithm({"type": "client", "name": "boxes"})
    model = str(make_agent(model_root / "agent"))
    job = client.submit(spec(user, jsonl(ROWS), algorithm=algorithm, model=model))

    def look_in(box: str):
        return box

    failed = client.serve_graders(job, environments={"boxes": [look_in]})
    assert (failed.status, failed.attempts) == ("failed", 0)
    assert (failed.error.code, failed.error.param) == (
        "environment_failed",
        "algorithm.environment",
    )
    assert "tunery.environment_tools" in failed.error.message
