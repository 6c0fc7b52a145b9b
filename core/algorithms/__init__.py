"""The training algorithms. The spec's algorithm `name` is implemented in the file `name.py`."""

from importlib import import_module
from typing import Any

from core.algorithms.base import Algorithm
from core.spec.algorithms import OBJECTIVES
from core.workspace.job import Job

ALGORITHMS: dict[str, type[Algorithm[Any]]] = {
    name: import_module(f"{__name__}.{name}").ALGORITHM for name in OBJECTIVES
}


def algorithm_of(job: Job) -> Algorithm[Any]:
    """Returns the algorithm that the job trains with, or that an evaluation measures by."""
    objective = job.spec.objective
    assert objective
    return ALGORITHMS[objective.name](objective, job)
