"""Following the best checkpoint by a held-out metric, and deciding when to stop early.

This record is saved in every checkpoint, so a resumed job decides as an undisturbed one would.
Every rank gets the same held-out measures, and so makes the same decisions.
"""

import math
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from core.protocol.tasks import HeldOutMeasured
from core.spec.evaluation import KeepBest

# A checkpoint that was the best so far holds the outputs that its exports are checked against.
EVIDENCE = "evidence.pt"
_FILE = "best.json"


class BestCheckpoint(BaseModel):
    step: int | None = None  # of the best checkpoint so far
    value: float | None = None
    measures_since: int = 0
    is_final: bool = False  # whether `patience` has run out, which ends the job early

    @classmethod
    def read(cls, checkpoint: Path | None) -> Self:
        if checkpoint is None or not (checkpoint / _FILE).is_file():
            return cls()
        return cls.model_validate_json((checkpoint / _FILE).read_bytes())

    def write(self, checkpoint: Path) -> None:
        (checkpoint / _FILE).write_text(self.model_dump_json())

    def consider(
        self, measured: HeldOutMeasured, metric: str, rule: KeepBest, *, lower_is_better: bool
    ) -> bool:
        """Records a measure, and returns whether it is the best."""
        sign = -1 if lower_is_better else 1
        value = measured.loss if metric == "loss" else measured.metrics[f"eval_{metric}"]
        gain = -math.inf
        if value is not None:
            gain = math.inf if self.value is None else sign * (value - self.value)
        if gain > rule.min_delta:
            self.step, self.value, self.measures_since = measured.step, value, 0
            return True
        self.measures_since += 1
        self.is_final = self.measures_since >= (rule.patience or math.inf)
        return False

    def folder_among(self, checkpoints: list[Path]) -> Path | None:
        """Returns the best checkpoint's folder, if it is one of these and still exists."""
        name = f"checkpoint-{self.step}"
        return next((c for c in checkpoints if c.name == name and c.is_dir()), None)
