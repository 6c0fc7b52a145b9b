"""A grader plug-in. With this folder in TUNERY_GRADER_ROOTS, a job can ask for

{"type": "python", "plugin": "word_budget", "args": {"words": 20}}
"""

from typing import Any


def grade(answer: Any, words: int = 50) -> float:
    """Returns 1 within the word budget, and less the further the completion runs over it.

    A row can set its own budget in a column `words`.
    """
    budget = int(answer.columns.get("words") or words)
    used = len(answer.text.split())
    return min(1.0, budget / used) if used else 0.0
