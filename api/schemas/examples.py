"""The specs that /docs offers. Each runs as it stands, and a test runs them."""

from typing import Annotated, Any

from fastapi import Body
from fastapi.openapi.models import Example
from pydantic import BeforeValidator

from core.spec.grader_trial import GraderTrial
from core.spec.job import JobSpec
from core.spec.storable import check_storable
from core.spec.sweep import SweepSpec

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TRIAL = {"train": {"sample": "tickets"}, "max_rows": 20}
SPECS = {
    "lora": Example(
        summary="LoRA, with every default",
        description="For your own data, put the id from `POST /v1/files` in `data.train`.",
        value={"model": MODEL, "data": _TRIAL},
    ),
    "qlora": Example(
        summary="QLoRA on the attention layers",
        value={
            "model": MODEL,
            "name": "tickets-qlora",
            "metadata": {"project": "triage"},
            "data": _TRIAL,
            "quantization": "nf4",
            "lora": {"r": 8, "alpha": 16, "targets": ["q_proj", "k_proj", "v_proj", "o_proj"]},
            "training": {"max_steps": 2, "batch_size": 4, "learning_rate": 0.0005},
        },
    ),
    "full": Example(
        summary="All weights",
        value={
            "model": MODEL,
            "data": _TRIAL,
            "lora": None,
            "training": {"max_steps": 2, "batch_size": 4, "schedule": "cosine"},
        },
    ),
}
SpecBody = Annotated[JobSpec, Body(openapi_examples=SPECS)]
_SWEEP = Example(
    summary="Three learning rates",
    value={
        "spec": {"model": MODEL, "data": _TRIAL | {"eval_fraction": 0.4}},
        "grid": {"training.learning_rate": [0.0001, 0.0003, 0.001]},
    },
)
SweepBody = Annotated[SweepSpec, Body(openapi_examples={"rates": _SWEEP})]
_GRADING = Example(
    summary="A right answer, after thinking",
    value={"graders": ["exact"], "completion": "<think>6 times 7</think>42", "reference": "42"},
)


def _storable(given: Any) -> Any:
    check_storable(given)
    return given


TrialBody = Annotated[
    GraderTrial, BeforeValidator(_storable), Body(openapi_examples={"exact": _GRADING})
]
