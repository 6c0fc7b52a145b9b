"""The request for a sweep: a job spec, and a grid of settings to try on it."""

import copy
import itertools
import json
import math
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from core.spec.base import Record, Section, invalid
from core.spec.job import JobSpec
from core.spec.storable import check_storable

MAX_TRIALS = 100
MAX_ROUNDS = 4
MULTIPLIER = "training.learning_rate_multiplier"
DEFAULT_MULTIPLIERS = (0.25, 0.5, 1, 2, 4)
# A plan would draw more held-out rows for a longer run, so such a sweep fixes their number.
HELD_OUT_ROWS, HELD_OUT_PROMPTS = 500, 100
_SET_THE_LENGTH = {"training.epochs", "training.max_steps", "training.batch_size"}
_SECTIONS = ("training", "lora", "algorithm", "quantization", "dtype")
_CHANGE_THE_COMPARISON = (
    *("training.seed", "training.max_length", "training.whole_context", "training.keep_best"),
    *("algorithm.name", "algorithm.graders", "algorithm.labels", "algorithm.completions"),
    *("algorithm.teacher", "algorithm.revision", "algorithm.quantization", "algorithm.environment"),
)
Settings = dict[str, Any]


class Round(Record):
    """One round of successive halving."""

    share: float
    """The share of its steps that each trial has trained when the round's trials are compared."""
    trials: int
    """The most trials that take part."""


class SweepSpec(Section):
    """A search for the best settings of one job."""

    spec: JobSpec
    """The job. Each trial is this job with one combination of the grid's values."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] | None = Field(None, min_length=1)
    """The values to try for each field, such as `{"training.learning_rate": [1e-4, 1e-3]}`. Null
    tries a quarter, a half, once, twice and four times the job's learning rate."""
    metric: str | None = Field(None, min_length=1, max_length=200)
    """The held-out metric that ranks the trials. Null is the one that `training.keep_best` would
    use, or `accuracy` if the grid changes how a preference algorithm computes its loss."""
    stop_early: bool = True
    """Stop the worse trials by successive halving. False trains every trial to its end."""

    @property
    def resolved_grid(self) -> dict[str, list[Any]]:
        own = self.spec.training.learning_rate_multiplier
        return self.grid or {MULTIPLIER: [own * each for each in DEFAULT_MULTIPLIERS]}

    @property
    def resolved_metric(self) -> str:
        changes_loss = any(field.startswith("algorithm.") for field in self.resolved_grid)
        if changes_loss and self.spec.best_metric == "loss" and "accuracy" in self._metrics:
            return self.metric or "accuracy"
        return self.metric or self.spec.best_metric

    @property
    def lower_is_better(self) -> bool:
        return self.spec.is_lower_better(self.resolved_metric)

    @property
    def _metrics(self) -> list[str]:
        assert self.spec.objective
        return list(dict.fromkeys([*self.spec.objective.metric_names, self.spec.best_metric]))

    @property
    def _lets_plan_choose_prompts(self) -> bool:
        spec = self.spec
        return spec.best_needs_completions and not spec.sampling and spec.evaluation.answers is None

    def combinations(self) -> list[Settings]:
        grid = self.resolved_grid
        return [dict(zip(grid, each, strict=True)) for each in itertools.product(*grid.values())]

    def rounds(self) -> list[Round]:
        """Returns rounds that each train twice as far as the last, on about half of its trials.

        Two trials train to the end, so that the winner is compared with a finished model.
        """
        trials = len(self.combinations())
        halvings = min(math.ceil(math.log2(trials / 2)), MAX_ROUNDS - 1) if self.stop_early else 0
        if halvings == 0:
            return [Round(share=1, trials=trials)]
        return [
            Round(share=2.0**-left, trials=round(2 * (trials / 2) ** (left / halvings)))
            for left in range(halvings, -1, -1)
        ]

    def trial_spec(self, settings: Settings, sweep_id: str) -> JobSpec:
        """Returns the job that tries these settings."""
        spec = self.spec.as_submitted()
        if _SET_THE_LENGTH & settings.keys() and self.spec.evaluation.max_rows is None:
            _assign(spec, "evaluation.max_rows", HELD_OUT_ROWS)
        if _SET_THE_LENGTH & settings.keys() and self._lets_plan_choose_prompts:
            _assign(spec, "evaluation.answers", HELD_OUT_PROMPTS)
        for field in sorted(settings, key=len):  # a section comes before its own fields
            _assign(spec, field, settings[field])
        name = f"{self.spec.name or ''} {describe(settings)}".strip()
        metadata = self.spec.metadata | {"sweep": sweep_id}
        return JobSpec.model_validate(spec | {"name": name[:200], "metadata": metadata})

    @model_validator(mode="before")
    @classmethod
    def _refuse_what_cannot_be_stored(cls, given: Any) -> Any:
        check_storable(given)
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.spec.trains:
            raise invalid("spec.algorithm", "A sweep compares jobs that train. Choose one of them.")
        if self.resolved_metric not in self._metrics:
            raise invalid("metric", f"This job's held-out metrics are: {', '.join(self._metrics)}.")
        count = math.prod(map(len, self.resolved_grid.values()))
        if not 2 <= count <= MAX_TRIALS:
            problem = f"A sweep has 2 to {MAX_TRIALS} trials, and this grid makes {count:,}."
            raise invalid("grid", problem)
        for field, values in self.resolved_grid.items():
            _check_field(field, values)
        for settings in self.combinations():
            self._check_trial(settings)
        return self

    def _check_trial(self, settings: Settings) -> None:
        try:
            trial = self.trial_spec(settings, "sweep")
        except ValidationError as error:
            [problem, *_] = error.errors()
            path = {*problem["loc"], *str(problem.get("ctx", {}).get("field")).split(".")}
            at_fault = [f"grid.{field}" for field in settings if path >= {*field.split(".")}]
            message = f"With {describe(settings)}: {problem['msg']}"
            raise invalid(next(iter(at_fault), "grid"), message) from error
        if "training.epochs" in settings and trial.training.max_steps:
            message = "This has no effect while training.max_steps is set. Leave one of them out."
            raise invalid("grid.training.epochs", message)


def describe(settings: Settings) -> str:
    """Returns a short label for a trial, such as `learning_rate=0.001 r=8`."""
    return " ".join(
        f"{field.rpartition('.')[2]}={value if isinstance(value, str) else json.dumps(value)}"
        for field, value in settings.items()
    )


def _check_field(field: str, values: list[Any]) -> None:
    is_excluded = field in ("training", "algorithm") or field.startswith(_CHANGE_THE_COMPARISON)
    if is_excluded or field.partition(".")[0] not in _SECTIONS:
        raise invalid(
            f"grid.{field}",
            "A sweep cannot vary this, since its trials must share their held-out rows and metric. "
            "It varies `lora`, `quantization`, `dtype`, and fields such as training.learning_rate "
            "or algorithm.beta. To compare anything else, submit ordinary jobs.",
        )
    if len(values) > len({json.dumps(value, sort_keys=True) for value in values}):
        raise invalid(f"grid.{field}", "A value is given twice. Remove one.")


def _assign(spec: dict[str, Any], field: str, value: Any) -> None:
    *sections, name = field.split(".")
    for section in sections:
        spec = spec.setdefault(section, {"name": "sft"} if section == "algorithm" else {})
        if not isinstance(spec, dict):
            raise invalid(f"grid.{field}", f"This cannot be set while `{section}` has no fields.")
    spec[name] = copy.deepcopy(value)
