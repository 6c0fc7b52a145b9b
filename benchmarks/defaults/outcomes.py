"""What the defaults alone achieve, as exact matches on unseen prompts.

    python -m benchmarks.defaults.outcomes formatting [--epochs auto]
    python -m benchmarks.defaults.outcomes banking --data FOLDER [--epochs auto]

`formatting` trains on 120 rows that it makes, and asks 20 other prompts. `banking` trains on the
first ten intents in FOLDER/banking77_train.csv, and asks their rows of banking77_test.csv.
"""

import argparse
import csv
import random
import tempfile
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.defaults.tasks import Rows
from core.spec.job import TrainingSpec
from tests.support.rig import QUICK, Rig

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def formatting() -> tuple[Rows, Rows]:
    """Returns training and test rows in which an order is rewritten in a fixed format."""
    names = ["Anna", "Ben", "Carla", "David", "Emma", "Frank", "Grace", "Henry"]
    goods = ["apples", "chairs", "lamps", "pens", "books", "cups", "plates", "shirts"]
    orders = random.Random(0).sample(list(product(names, goods, range(2, 60))), 140)
    rows = [
        {"prompt": f"{name} wants {count} {good}.", "completion": f"ORDER|{good}|{count}|{name}"}
        for name, good, count in orders
    ]
    return rows[:120], rows[120:]


def banking(folder: Path) -> tuple[Rows, Rows]:
    """Returns the training and test rows of the first ten intents."""
    train, test = (_table(folder / f"banking77_{part}.csv") for part in ("train", "test"))
    ten = list(dict.fromkeys(row["category"] for row in train))[:10]
    return [r for r in train if r["category"] in ten], [r for r in test if r["category"] in ten]


def _table(path: Path) -> Rows:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def measure(train: Rows, test: Rows, data: dict[str, Any], training: dict[str, Any]) -> str:
    """Trains and evaluates in this process, and returns a line with the report's exact match."""
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), [])
        defaults = TrainingSpec().model_dump(include=set(QUICK))  # in place of the rig's own
        run = rig.prepare(
            MODEL,
            train,
            data=data | {"eval": rig.file(test)},
            training=defaults | training,
            evaluation={"answers": len(test), "general_text": False},
        )
        report = run.train().export().evaluate().report
    plan, right = run.plan, report.measures["exact_match"]
    return (
        f"{plan.rows.train} rows, {plan.steps} steps at {plan.spec.training.learning_rate:g}: "
        f"exact match {right.before:.0%} -> {right.after:.0%} of {right.rows}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("task", choices=["formatting", "banking"])
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--epochs", choices=["auto"])
    arguments = parser.parse_args()
    training = {"epochs": arguments.epochs} if arguments.epochs else {}
    if arguments.task == "banking":
        data = {"columns": {"prompt": "text", "completion": "category"}}
        print(measure(*banking(arguments.data), data, training))
    else:
        print(measure(*formatting(), {}, training))


if __name__ == "__main__":
    main()
