"""The `trackers` of a job spec. The operator sets their servers and credentials."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from core.spec.base import Section, invalid

TrackerType = Literal["wandb", "mlflow", "tensorboard"]
_WANDB_NAME = r"^[^/\\#?%:]+$"
_OWN_TAG = re.compile(r"status|mlflow\.(runName|user)|(tunery|error|report|changed)\..*")


class Wandb(Section):
    """A run in Weights & Biases. The run has the job's id."""

    type: Literal["wandb"]
    """The tracker."""
    project: str | None = Field(None, max_length=128, pattern=_WANDB_NAME)
    """The project. If null, it is the operator's `WANDB_PROJECT`, or else `tunery`."""
    entity: str | None = Field(None, max_length=128, pattern=_WANDB_NAME)
    """The team or user that owns the project. If null, it is the operator's default."""
    name: str | None = Field(None, min_length=1, max_length=200)
    """The run's name. If null, it is the job's name, or else its id."""
    tags: list[Annotated[str, Field(min_length=1, max_length=64)]] = Field([], max_length=32)
    """The run's tags: up to 32, each of up to 64 characters."""


class Mlflow(Section):
    """A run in MLflow."""

    type: Literal["mlflow"]
    """The tracker."""
    experiment: str | None = Field(None, min_length=1, max_length=200)
    """The experiment, which is created if it is new. If null, it is the operator's
    `MLFLOW_EXPERIMENT_NAME`, or else `tunery`."""
    name: str | None = Field(None, min_length=1, max_length=200)
    """The run's name. If null, it is the job's name, or else its id."""
    tags: dict[
        Annotated[str, Field(min_length=1, max_length=64)], Annotated[str, Field(max_length=512)]
    ] = Field({}, max_length=32)
    """The run's tags: up to 32, with keys of up to 64 characters and values of up to 512."""

    @field_validator("tags")
    @classmethod
    def _refuse_own_tags(cls, tags: dict[str, str]) -> dict[str, str]:
        for key in tags:
            if _OWN_TAG.fullmatch(key.replace("/", ".")):
                raise invalid(None, f"Tunery writes the tag '{key}' itself. Choose another key.")
        return tags


class Tensorboard(Section):
    """An event file for TensorBoard, in the job's folder."""

    type: Literal["tensorboard"]
    """The tracker."""


def _expand_type(given: Any) -> Any:
    return {"type": given} if isinstance(given, str) else given


def _one_of_each(trackers: list[Any]) -> list[Any]:
    types = [tracker.type for tracker in trackers]
    for index, kind in enumerate(types):
        if kind in types[:index]:
            raise invalid(str(index), f"A job has one run in each tracker. Name {kind} once.")
    return trackers


_Config = Annotated[Wandb | Mlflow | Tensorboard, Field(discriminator="type")]
Tracker = Annotated[
    _Config, BeforeValidator(_expand_type, json_schema_input_type=TrackerType | _Config)
]
Trackers = Annotated[list[Tracker], AfterValidator(_one_of_each)]
