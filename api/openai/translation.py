"""From OpenAI's request to a job spec, and from the spec's field names back to OpenAI's."""

import secrets
from collections.abc import Collection
from typing import Any

from pydantic import ValidationError

from api.http.errors import invalid_request
from api.openai.requests import FineTuningRequest, MethodType
from api.openai.training_file import FileSummary
from core.errors import TuneryError
from core.spec.job import JobSpec
from core.store.tables import Json

GROUP_SIZE = 8
# Every column but `messages` is for the graders, so stop column detection from using any.
_ONLY_MESSAGES = {"messages": "messages"} | dict.fromkeys(
    ["completion", "system", "history", "chosen", "rejected", "ranked", "label"], ""
)
_DEFAULTS: dict[MethodType, Json] = {
    "supervised": {"algorithm": {"name": "sft"}},
    "dpo": {"algorithm": {"name": "dpo"}},
    "reinforcement": {
        "algorithm": {"name": "grpo", "max_new_tokens": 1024},
        "data": {"columns": _ONLY_MESSAGES},
        "training": {"batch_size": 8},
    },
}
_THEIR_NAMES = {
    "model": "model",
    "data.train": "training_file",
    "data.columns": "training_file",
    "data.eval": "validation_file",
    "algorithm.graders": "method.reinforcement.grader",
    "training.learning_rate": "learning_rate_multiplier",
    "training.batch_size": "batch_size",
    "trackers": "integrations",
}


def method_of(spec: JobSpec) -> MethodType | None:
    """Returns OpenAI's name for the job's algorithm, or None if OpenAI has no such method."""
    if spec.trains and spec.sampling:
        return "reinforcement"
    methods = {settings["algorithm"]["name"]: method for method, settings in _DEFAULTS.items()}
    return methods.get(spec.algorithm.name)


def to_spec(
    asked: FineTuningRequest, files: dict[str, FileSummary], judge_endpoints: Collection[str] = ()
) -> JobSpec:
    """Returns the job spec for an OpenAI request.

    Its `tunery` field may override the defaults, but may not contradict OpenAI's own fields.
    """
    own = dict(asked.tunery)
    if isinstance(own.get("algorithm"), str):
        own["algorithm"] = {"name": own["algorithm"]}
    defaults = _defaults(asked, files["training_file"].rows)
    chosen = _overridden(_overridden(defaults, _DEFAULTS[asked.method.type]), own)
    said = {
        path: value for path, value in _said(asked, judge_endpoints).items() if value is not None
    }
    for path, value in said.items():
        if _holds(own, path):
            raise _contradiction(path, "OpenAI's own fields set this too. Leave one out.")
        chosen = _overridden(chosen, _nested(path, value))
    try:
        spec = JobSpec.model_validate(chosen)
    except ValidationError as error:
        details = [each | {"loc": ("body", *each["loc"])} for each in error.errors()]
        raise in_their_terms(invalid_request(details)) from None
    if method_of(spec) != asked.method.type:
        raise _contradiction("algorithm", f"This is not {asked.method.type}. Use POST /v1/jobs.")
    if spec.training.max_steps and "training.epochs" in said:
        raise _contradiction("training.max_steps", "It would override n_epochs. Leave one out.")
    if asked.method.type == "supervised" and not (spec.data and spec.data.columns):
        _refuse_another_methods_rows(files)
    return spec


def _refuse_another_methods_rows(files: dict[str, FileSummary]) -> None:
    """Raises if a supervised job's file is made for DPO or reinforcement, as OpenAI did.

    Column detection would otherwise find something in the file to imitate.
    """
    for field, file in files.items():
        if file.made_for:
            raise TuneryError(
                f"{field}: Its first row is one for {file.made_for}, but method.type is "
                "supervised. Change one, or say what to imitate in tunery.data.columns.",
                code="invalid_value",
                param=field,
            )


def their_name(param: str | None) -> str | None:
    """Returns OpenAI's name for a field of the spec, or its path under `tunery` if it has none."""
    for ours, theirs in _THEIR_NAMES.items():
        if f"{param}.".startswith(f"{ours}."):
            return theirs
    return param and f"tunery.{param}"


def in_their_terms(error: TuneryError) -> TuneryError:
    return TuneryError(error.message, code=error.code, param=their_name(error.param))


def _defaults(asked: FineTuningRequest, rows: int) -> Json:
    """Returns the spec defaults that match OpenAI's service.

    It trained on every row in full, validated on a whole file, and kept three epochs' checkpoints.
    """
    training = {
        "epochs": _auto_epochs(rows),
        "batch_size": min(max(rows // 100, 1), 32) if rows else 8,
        "seed": secrets.randbelow(2**31),
        "whole_context": True,
        "keep_epochs": 3,
    }
    if asked.settings.get("learning_rate_multiplier"):  # a number scales the fixed rate
        training["adapt_learning_rate"] = False
    return {
        "data": {"eval_fraction": 0},
        "training": training,
        "evaluation": {"max_rows": 10**9} if asked.validation_file else {},
    }


def _auto_epochs(rows: int) -> int:
    """Returns epochs by OpenAI's published rule: 3, adjusted towards 100 to 25,000 examples."""
    if 0 < rows * 3 < 100:
        return min(100 // rows, 25)
    return 3 if rows * 3 <= 25_000 else max(25_000 // rows, 1)


def _said(asked: FineTuningRequest, judge_endpoints: Collection[str]) -> Json:
    """Returns the request's values by spec field. None means `auto` or left out."""
    given = asked.settings
    compute, reinforcement = given.get("compute_multiplier"), asked.method.reinforcement
    return {
        "model": asked.model,
        "name": asked.suffix or None,
        "data.train": asked.training_file,
        "data.eval": asked.validation_file,
        "algorithm.beta": given.get("beta"),
        "algorithm.graders": reinforcement and reinforcement.grader.tunery_graders(judge_endpoints),
        "algorithm.group_size": compute and round(GROUP_SIZE * compute),
        "training.epochs": given.get("n_epochs"),
        "training.batch_size": given.get("batch_size"),
        "training.learning_rate_multiplier": given.get("learning_rate_multiplier"),
        "training.eval_every": given.get("eval_interval"),
        "training.seed": asked.seed,
        "metadata": asked.metadata or None,
        "trackers": [each.tracker() for each in asked.integrations] or None,
    }


def _overridden(under: Any, over: Any) -> Any:
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: _overridden(under.get(key), value) for key, value in over.items()}


def _nested(path: str, value: Any) -> Json:
    section, _, field = path.partition(".")
    return {section: {field: value} if field else value}


def _holds(own: Json, path: str) -> bool:
    """Returns whether `own` sets this field. A section that is not an object counts for all."""
    section, _, field = path.partition(".")
    if section not in own:
        return False
    return not (field and isinstance(own[section], dict)) or field in own[section]


def _contradiction(path: str, fix: str) -> TuneryError:
    return TuneryError(f"tunery.{path}: {fix}", code="invalid_value", param=f"tunery.{path}")
