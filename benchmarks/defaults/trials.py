"""Training at one learning rate after another, and keeping each result in a file."""

import gc
import json
import math
import random
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.defaults.tasks import TASKS

HELD_OUT_ROWS = 32


@dataclass(frozen=True)
class Setting:
    """Everything about a run but its learning rate. A rank of 0 trains all weights."""

    task: str
    model: str = "135M"
    steps: int = 12
    batch: int = 4
    rank: int = 16
    alpha: int = 32

    def spec(self) -> dict[str, Any]:
        """Returns the job's spec, without its data."""
        return {
            "model": f"HuggingFaceTB/SmolLM2-{self.model}-Instruct",
            "algorithm": TASKS[self.task][1],
            "lora": {"r": self.rank, "alpha": self.alpha} if self.rank else None,
            "training": {"max_steps": self.steps, "batch_size": self.batch},
        }


class Trials:
    """The held-out losses measured so far. In RL, the loss is one minus the reward."""

    def __init__(self, results: Path, data: Path | None = None) -> None:
        self._results, self._data = results, data
        self.losses: dict[Setting, dict[float, float]] = {}
        self.before: dict[Setting, float] = {}
        for line in results.read_text().splitlines() if results.exists() else []:
            self._note(json.loads(line))

    def loss(self, setting: Setting, rate: float) -> float:
        """Returns the held-out loss after training at this rate, and trains if it is not known."""
        rate = float(f"{rate:.2g}")
        if rate not in self.losses.get(setting, {}):
            assert self._data
            measured = _train(setting, rate, self._data, self.before.get(setting))
            result = asdict(setting) | {"rate": rate} | measured
            with self._results.open("a") as file:
                print(json.dumps(result), file=file)
            self._note(result)
        return self.losses[setting][rate]

    def search(self, setting: Setting, first_rate: float) -> None:
        """Tries rates half a decade apart, until the best has a worse one on each side."""
        if setting not in self.losses:
            self.loss(setting, first_rate)
        while len(losses := self.losses[setting]) < 7:
            best = min(losses, key=losses.__getitem__)
            if best == max(losses):
                self.loss(setting, best * math.sqrt(10))
            elif best == min(losses):
                self.loss(setting, best / math.sqrt(10))
            else:
                return

    def _note(self, result: dict[str, Any]) -> None:
        setting = Setting(**{name: result[name] for name in Setting.__dataclass_fields__})
        self.losses.setdefault(setting, {})[result["rate"]] = result["after"]
        self.before[setting] = result["before"]


def _train(setting: Setting, rate: float, data: Path, before: float | None) -> dict[str, float]:
    # Imported here, so that printing the table needs no torch.
    from core.protocol.tasks import HeldOutMeasured
    from tests.support.rig import Rig

    rows, spec = TASKS[setting.task][0](data), setting.spec()
    random.Random(0).shuffle(rows)
    spec["training"] |= {"learning_rate": rate, "eval_every": setting.steps}
    # Either setting makes training measure its last step, and keep_best also measures the start.
    spec["training"] |= {"keep_best": {}} if before is None else {"keep_epochs": 1}
    with tempfile.TemporaryDirectory() as folder:
        rig = Rig(Path(folder), [])
        spec["data"] = {"eval": rig.file(rows[:HELD_OUT_ROWS]), "system_prompt": "Help."}
        run = rig.prepare(rows=rows[HELD_OUT_ROWS:], **spec).train()
    gc.collect()
    measures = [update for update in run.updates if isinstance(update, HeldOutMeasured)]
    losses = [1 - m.metrics["eval_reward"] if m.loss is None else m.loss for m in measures]
    result = {"before": before or losses[0], "after": losses[-1]}
    return {name: round(value, 4) for name, value in result.items()}
