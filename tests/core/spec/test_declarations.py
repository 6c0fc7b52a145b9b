"""Algorithms declare what they need."""

from typing import Literal

import pytest

from core.spec.job import JobSpec
from core.spec.job_kind import JobKind
from core.spec.objective import Objective


def test_an_algorithm_cannot_be_defined_without_its_required_declarations():
    with pytest.raises(TypeError, match=r"Pairs must declare .*head.*metrics"):

        class Pairs(Objective):
            name: Literal["pairs"]
            data_kind = "pairs"

    with pytest.raises(TypeError, match=r"Other must declare .*makes_model"):

        class Other(JobKind):
            name: Literal["other"]
            trains = False


@pytest.mark.parametrize(
    ("changes", "metric"),
    [
        ({"algorithm": "dpo"}, "loss"),
        ({"algorithm": {"name": "grpo", "graders": ["exact"]}}, "reward"),
        ({"algorithm": "dpo", "evaluation": {"graders": ["exact"]}}, "grade"),
        ({"algorithm": {"name": "evaluate", "objective": "dpo"}}, "loss"),
        ({"algorithm": {"name": "evaluate", "objective": "dpo", "baseline": "a/c"}}, "accuracy"),
        ({"algorithm": {"name": "evaluate", "objective": "reward", "baseline": "a/c"}}, "loss"),
    ],
)
def test_the_spec_alone_decides_the_verdicts_metric(changes, metric):
    spec = JobSpec.model_validate({"model": "a/b", "data": {"train": "file-1"}} | changes)
    assert spec.verdict_metric == metric
