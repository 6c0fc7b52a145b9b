"""The tasks that learning rates are measured on: rows from public files, or made here."""

import calendar
import csv
import json
import random
from collections import Counter
from collections.abc import Callable
from itertools import permutations
from pathlib import Path
from typing import Any

Rows = list[dict[str, Any]]


def intents(folder: Path) -> Rows:
    """Returns Banking77 messages of its twenty commonest intents, with the intent's name."""
    with (folder / "banking77_train.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    commonest = dict(Counter(row["category"] for row in rows).most_common(20))
    return [_row(row["text"], row["category"]) for row in rows if row["category"] in commonest]


def instructions(folder: Path) -> Rows:
    """Returns short general instructions with their completions."""
    rows = json.loads((folder / "alpaca_short_rasbt.json").read_bytes())
    return [_row(_instruction(row), row["output"]) for row in rows]


def sql(folder: Path) -> Rows:
    """Returns WikiSQL's shorter questions about a table, with their queries."""
    texts = [row["text"] for row in _lines(folder / "wikisql_text_train.jsonl")]
    return [_row(*text.rsplit("\nA: ", 1)) for text in sorted(texts, key=len)[:300]]


def dates(_: Path) -> Rows:
    """Returns dates in words, to be written as day, month and year in figures."""
    draw = random.Random(0).randint
    days = sorted({(draw(1950, 2030), draw(1, 12), draw(1, 28)) for _ in range(400)})
    return [
        _row(f"{calendar.month_name[month]} {day}, {year}", f"<{day:02}|{month:02}|{year}>")
        for year, month, day in days
    ]


def politeness(folder: Path) -> Rows:
    """Returns pairs in which the politer completion is preferred."""
    rows = json.loads((folder / "pref_alpaca_rasbt.json").read_bytes())
    return [
        {"prompt": _instruction(row), "chosen": row["chosen"], "rejected": row["rejected"]}
        for row in rows
        if row["chosen"] != row["rejected"] and len(row["chosen"] + row["rejected"]) < 160
    ]


def sums(_: Path) -> Rows:
    """Returns pairs in which the right sum is preferred to one that is a little off."""
    draw = random.Random(0).choice
    return [
        _pair(_row(f"What is {a} + {b}?", str(a + b)), str(a + b + draw([-2, -1, 1, 2])))
        for a, b in permutations(range(1, 21), 2)
    ]


def copies(_: Path) -> Rows:
    """Returns prompts that ask for a phrase to be repeated. The reward is the similarity."""
    colours = ["red", "green", "blue", "black", "white", "brown", "pink", "grey", "old", "new"]
    things = ["car", "door", "hat", "bird", "boat", "cup", "shoe", "lamp", "book"]
    return [_row(f"Say: {a} {b}", f"{a} {b}") for a in colours for b in things]


_SFT, _DPO = {"name": "sft"}, {"name": "dpo"}
_GRPO = {"name": "grpo", "graders": ["similarity"], "group_size": 8, "max_new_tokens": 4}
TASKS: dict[str, tuple[Callable[[Path], Rows], dict[str, Any]]] = {
    "intents": (intents, _SFT),
    "instructions": (instructions, _SFT),
    "dates": (dates, _SFT),
    "sql": (sql, _SFT),
    "sums": (sums, _DPO),
    "politeness": (politeness, _DPO),
    "copies": (copies, _GRPO),
}


def _row(prompt: str, completion: str) -> dict[str, Any]:
    return {"prompt": prompt, "completion": completion}


def _pair(row: dict[str, Any], rejected: str) -> dict[str, Any]:
    return {"prompt": row["prompt"], "chosen": row["completion"], "rejected": rejected}


def _instruction(row: dict[str, Any]) -> str:
    return f"{row['instruction']} {row['input']}".strip()


def _lines(path: Path) -> Rows:
    return [json.loads(line) for line in path.read_text().splitlines()]
