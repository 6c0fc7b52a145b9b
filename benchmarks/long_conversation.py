"""Measures how the time of a plan grows with the turns of one conversation.

python -m benchmarks.long_conversation
"""

import tempfile
import time
from pathlib import Path

from tests.support.rig import Rig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TURNS = (2, 500, 1000, 2000)


def seconds_to_plan(rig: Rig, turns: int) -> float:
    messages = [
        {"role": ("user", "assistant")[turn % 2], "content": f"This is turn {turn} of a long talk."}
        for turn in range(turns)
    ]
    started = time.process_time()
    rig.plan(MODEL, [{"messages": messages}], data={"eval_fraction": 0})
    return time.process_time() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), [])
        seconds_to_plan(rig, 2)  # for the imports and the download
        seconds = [min(seconds_to_plan(rig, turns) for _ in range(3)) for turns in TURNS]
    for turns, taken in zip(TURNS, seconds, strict=True):
        print(f"{turns:>5} turns: {taken:.2f} s, {taken / seconds[0]:.1f} times the shortest")


if __name__ == "__main__":
    main()
