"""A judge at a listed endpoint, through the real service, as a user who is not an admin."""

import json

import pytest

from tests.support.mock_judge import KEY, by_length, mock_judge
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl


@pytest.mark.further
def test_a_job_outlasts_a_judge_that_fails_and_nobody_sees_its_key(tiny, tmp_path):
    model = tiny()
    with mock_judge() as judge:
        settings = {"TUNERY_JUDGE_ENDPOINTS": json.dumps({"big": judge.endpoint})}
        with Stack(tmp_path, model.parent, JUDGE_API_KEY=KEY, **settings) as stack:
            user = stack.start("serve").as_new_user("teammate")
            grader = {"type": "judge", "endpoint": "big", "rubric": "Longer is better."}
            algorithm = {"name": "grpo", "group_size": 4, "max_new_tokens": 6}
            spec = {
                "model": str(model),
                "data": {"train": user.upload(jsonl(echo_rows(20))), "eval_fraction": 0},
                "algorithm": algorithm | {"graders": [grader | {"mode": "rank"}]},
                "training": {"max_steps": 4, "batch_size": 1},
                "exports": ["adapter"],
            }
            refusal = 400, {"error": f"{KEY} is over its budget"}
            judge.answer = lambda asked: by_length(asked) if len(judge.requests) < 4 else refusal
            job_id = user.submit(spec)
            failed = user.wait(job_id, lambda job: job["status"] == "failed")
            assert "over its budget" in failed["error"]["message"]
            assert [each["step"] for each in user.items(job_id, "checkpoints")] == [2]

            judge.answer = by_length
            user.post(f"/jobs/{job_id}/retry")
            user.succeed(job_id)
            assert len(judge.requests) == 1 + 4 + 1  # the plan, each step, and the refused one

            shown = [{"role": "user", "content": "{{sample.output_text}}"}]
            theirs = {"type": "score_model", "model": "big", "input": shown}
            judge.answer = lambda _: '{"result": 0.25}'
            asked = {"grader": theirs, "model_sample": "Oslo"}
            assert user.post("/fine_tuning/alpha/graders/run", json=asked)["reward"] == 0.25
    stored = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert stored and [path for path in stored if KEY.encode() in path.read_bytes()] == []
