"""An environment with a state and its own rewards: the model must find a secret number.

Run this file to write `secrets.jsonl`. docs/guides/agents.md shows how to train on it.
"""

import json
import re
from pathlib import Path
from typing import Any


class Environment:
    def reset(self, row: dict[str, Any]) -> None:
        self.secret, self.misses = row["secret"], 0

    def step(self, message: dict[str, Any]) -> tuple[str, float, bool]:
        """Returns what the model is told, the turn's reward, and whether the episode is over."""
        numbers = re.findall(r"\d{1,3}", message["content"])
        if not numbers:
            return "Answer with a number.", 0.0, False
        if (guess := int(numbers[-1])) == self.secret:
            return "Right.", 1 - 0.1 * self.misses, True
        self.misses += 1  # A miss earns a little, so that the model first learns to guess at all.
        return "Higher." if guess < self.secret else "Lower.", 0.05, False


if __name__ == "__main__":
    rows = (
        {"prompt": f"Guess my number from 1 to {most}. Answer with one number.", "secret": secret}
        for most in range(5, 21)
        for secret in range(1, most + 1)
    )
    Path("secrets.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
