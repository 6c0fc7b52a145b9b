"""`tunery.json`: the record in a checkpoint or an export for jobs that start from it."""

from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from core.spec.algorithms import JOB_KINDS
from core.spec.plan import Ancestor, ModelSource
from core.spec.weights import LoraSpec, Quantization

_FILE = "tunery.json"


class Provenance(BaseModel):
    format: int = 1
    job_id: str
    step: int
    algorithm: str = "sft"
    ancestors: list[Ancestor] = []
    origin: ModelSource | None = None  # the model that the chain started from
    full_weights: bool = False  # whether every weight was trained
    remote_code_of: str | None = None  # the repository whose code the model needs
    base: ModelSource | None = None  # set for an adapter, as are the next three
    lora: LoraSpec | None = None
    quantization: Quantization | None = None
    config_overrides: dict[str, Any] = {}
    holds_qlora_update: bool = False  # in these weights, or in an adapter's base

    @property
    def lineage(self) -> list[Ancestor]:
        own = Ancestor(job_id=self.job_id, algorithm=self.algorithm, step=self.step)
        kind = JOB_KINDS.get(self.algorithm)  # Another release may have written the file.
        # At step 0 of a job that trains, the weights are still those of its parent.
        is_own = self.step or (kind and not kind.trains)
        return [*self.ancestors, own] if is_own else self.ancestors

    def write(self, folder: Path) -> None:
        (folder / _FILE).write_text(self.model_dump_json(indent=1))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        path = folder / _FILE
        return cls.model_validate_json(path.read_bytes()) if path.is_file() else None
