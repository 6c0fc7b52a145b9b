"""Measures how long a step of 64 completions waits for a judge that takes 1 s for each.

python -m benchmarks.judge
"""

import json
import tempfile
import time
from pathlib import Path

from tests.support.mock_judge import KEY, by_length, mock_judge
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl, make_model

STEPS, PROMPTS, GROUP_SIZE = 3, 8, 8


def main() -> None:
    spans: list[tuple[float, float]] = []

    def slowly(request: dict) -> str:
        began = time.monotonic()
        time.sleep(1)
        spans.append((began, time.monotonic()))
        return by_length(request)

    with tempfile.TemporaryDirectory() as scratch, mock_judge(slowly) as judge:
        folder, listed = Path(scratch), json.dumps({"slow": judge.endpoint})
        model = make_model(folder / "model", "llama")
        with Stack(folder, TUNERY_JUDGE_ENDPOINTS=listed, JUDGE_API_KEY=KEY) as stack:
            user = stack.start("serve").as_new_user("teammate")
            grader = {"type": "judge", "endpoint": "slow", "rubric": "Longer is better."}
            sampling = {"group_size": GROUP_SIZE, "max_new_tokens": 16}
            spec = {
                "model": str(model),
                "data": {"train": user.upload(jsonl(echo_rows())), "eval_fraction": 0},
                "algorithm": {"name": "grpo", "graders": [grader], **sampling},
                "training": {"max_steps": STEPS, "batch_size": PROMPTS},
            }
            user.succeed(user.submit(spec))
    waits: list[list[tuple[float, float]]] = []
    for span in sorted(spans)[1:]:  # The first request is the plan's.
        if not waits or span[0] > max(end for _, end in waits[-1]):
            waits.append([])
        waits[-1].append(span)
    assert len(waits) == STEPS, f"The requests of {STEPS} steps came in {len(waits)} waves."
    for step, wave in enumerate(waits, 1):
        seconds = max(end for _, end in wave) - wave[0][0]
        print(f"Step {step}: {len(wave)} requests were answered in {seconds:.2f} s.")


if __name__ == "__main__":
    main()
