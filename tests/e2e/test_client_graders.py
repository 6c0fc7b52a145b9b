"""Graders in a user's own process, through the real service, as a user who is not an admin."""

import json
import os
import runpy
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.support.rig import assert_same_weights
from tests.support.stack import TUNERY
from tests.support.tiny import echo_rows, jsonl
from tunery.handlers import grader_handler

pytestmark = pytest.mark.further
EXAMPLE = Path(__file__).parents[2] / "examples" / "sql"
QUESTIONS = runpy.run_path(str(EXAMPLE / "make_questions.py"))["questions"]()[:24]
RL = {"name": "grpo", "group_size": 4, "max_new_tokens": 6}
SQL = {"type": "client", "name": "sql"}
# A tiny model writes no SQL, so the example's reward is given a part that varies.
REWARD = f"""
import itertools, os, runpy, signal

example, calls = runpy.run_path({str(EXAMPLE / "reward.py")!r}), itertools.count(1)

def grade(answer):
    if str(next(calls)) == os.environ.get("KILL_AT_CALL"):
        os.kill(os.getpid(), signal.SIGKILL)
    [(size,)] = example["rows_of"](f"SELECT {{len(answer.text)}} % 5")
    return example["grade"](answer) + size / 10
"""


def new_user(stack):
    return stack.as_new_user(f"u{uuid.uuid4().hex}")


def command(user, folder, *arguments, **environment):
    key = user.http.headers["authorization"].removeprefix("Bearer ")
    environment |= {"TUNERY_URL": user.url, "TUNERY_API_KEY": key}
    return subprocess.run(
        [*TUNERY, *map(str, arguments)],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )


def waits_for_client(job):
    return bool(job["queue"]) and job["queue"]["reason"]["code"] == "client"


def test_a_job_whose_grader_is_killed_ends_with_the_weights_of_a_calm_run(embedded, tiny, tmp_path):
    user = new_user(embedded)
    (tmp_path / "reward.py").write_text(REWARD)
    (tmp_path / "questions.jsonl").write_bytes(jsonl(QUESTIONS))
    train = ["train", tiny(), "questions.jsonl", "--grader", "sql=reward.py", "--no-plan"]
    train += ["--set", f"algorithm={json.dumps(RL)}", "--set", "evaluation.general_text=false"]
    train += ["--max-steps", 8, "--batch-size", 4, "--lr", 4e-3]
    killed = command(user, tmp_path, *train, KILL_AT_CALL="70")
    assert killed.returncode == -9, killed.stderr
    [job_id] = [job["id"] for job in user.get("/jobs")["data"] if not job["shared"]]
    job = user.wait(job_id, waits_for_client)
    assert job["status"] == "queued" and 0 < job["progress"]["step"] < 8
    assert f"tunery watch {job_id} --grader sql=FILE" in job["queue"]["reason"]["message"]
    assert job["progress"]["step"] in [each["step"] for each in user.items(job_id, "checkpoints")]
    assert job["spec"]["algorithm"]["graders"][0].items() >= SQL.items()

    watched = command(user, tmp_path, "watch", job_id, "--grader", "sql=reward.py")
    assert watched.returncode == 0, watched.stderr
    client = user.client()
    grade = runpy.run_path(str(tmp_path / "reward.py"))["grade"]
    calm = client.serve_graders(client.submit(job["submitted_spec"]), {"sql": grade})
    assert (calm.status, calm.attempts, client.job(job_id).attempts) == ("succeeded", 1, 2)
    assert_same_weights(*(user.artifact_path(each, "adapter") for each in (job_id, calm.id)))
    rewards = [[step.reward for step in client.metrics(each)] for each in (job_id, calm)]
    assert rewards[0] == rewards[1] and len(set(rewards[0])) > 1
    assert (
        client.report(job_id).measures["reward/sql"] == client.report(calm).measures["reward/sql"]
    )
    assert len(calm.code_hashes["grader/sql"]) == 64 and not user.events(job_id, "code_changed")


def test_a_job_waits_for_its_trial_and_for_the_grader_of_its_report(service, spec):
    user = new_user(service)
    evaluation = {"graders": [SQL], "general_text": False, "max_new_tokens": 4}
    client = user.client()
    job = client.submit(spec(user, evaluation=evaluation))
    assert user.wait(job.id, waits_for_client)["status"] == "waiting"

    failed = client.serve_graders(job, {"sql": lambda answer: answer.columns["lost"]})
    assert (failed.status, failed.attempts) == ("failed", 0)
    assert (failed.error.code, failed.error.param) == ("grader_failed", "evaluation.graders.0")
    assert "failed on line" in failed.error.message and "KeyError: 'lost'" in failed.error.message

    assert client.retry(job).status == "waiting"
    with client.handler_server([job.id], [grader_handler("sql", lambda answer: 0.5)]):
        user.wait(job.id, lambda now: now["status"] != "waiting")
    assert "gave 0.5 to all" in user.events(job.id, "plan_warning")[-1]["message"]
    trained = user.wait(job.id, waits_for_client)  # training itself needs no grader
    assert (trained["status"], trained["progress"]["step"]) == ("queued", 4)

    async def changed(answer):
        return 0.25

    assert client.serve_graders(job.id, {"sql": changed}).status == "succeeded"
    report = client.report(job)
    assert report.error is None and report.measures["grade/sql"].after == 0.25
    [event] = user.events(job.id, "code_changed")
    assert event["data"]["sha256"] == client.job(job).code_hashes["grader/sql"]


def test_one_process_serves_a_sweep_and_then_predict_and_evaluate(embedded, tiny, tmp_path):
    user = new_user(embedded)
    (tmp_path / "train.jsonl").write_bytes(jsonl(echo_rows(30)))
    (tmp_path / "size.py").write_text("async def grade(answer):\n    return len(answer.text) % 5\n")
    tune = ["tune", tiny(), "train.jsonl", "--algorithm", "grpo", "--grader", "size=size.py"]
    tune += ["--lr", "1e-3,1e-2", "--max-steps", 4, "--batch-size", 2, "--no-plan"]
    tune += ["--set", "algorithm.max_new_tokens=4", "--set", "evaluation.general_text=false"]
    tuned = command(user, tmp_path, *tune)
    assert tuned.returncode == 0, tuned.stderr
    [sweep] = user.client().sweeps()
    served = user.client().serve_graders(sweep.id, {"size": len})  # it has ended, so this returns
    assert (served.status, served.best) == ("succeeded", sweep.best)

    (tmp_path / "rows.jsonl").write_bytes(jsonl(echo_rows(5)))
    (tmp_path / "mine.py").write_text("def by_line(answer):\n    return answer.line / 10\n")
    flags = [sweep.best, "rows.jsonl", "--grader", "line=mine.py:by_line", "--grader", "exact"]
    flags += ["--max-new-tokens", 4, "--no-plan"]
    predicted = command(user, tmp_path, "predict", *flags, "--to", "out.jsonl")
    assert predicted.returncode == 0, predicted.stderr
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [row["scores"]["line"] for row in rows] == [0.1, 0.2, 0.3, 0.4, 0.5]
    evaluated = command(user, tmp_path, "evaluate", *flags, "--json")
    assert evaluated.returncode == 0, evaluated.stdout
    report = json.loads(evaluated.stdout.splitlines()[-1])["report"]
    assert report["measures"]["grade/line"]["after"] == pytest.approx(0.3)
