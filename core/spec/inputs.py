"""The models and the data sources that a spec reads, each with its role.

Permissions, id resolution, dependencies between jobs, downloads, memory and the model card's
lineage all loop over `ROLES`. To read one more model, add its field to the spec and an entry here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from core.spec.objective import Head

Phase = Literal["training", "report"]


@dataclass(frozen=True)
class Frozen:
    """How a job uses a model that it loads but does not train."""

    phase: Phase  # when it takes memory
    head: Head
    # The dictionary that pins such models by label: a field of the plan, or for the report a field
    # of the plan's `evaluation`.
    plan_field: str


@dataclass(frozen=True)
class Role:
    """What a job uses one of its inputs for."""

    name: str
    kind: Literal["model", "data"]
    paths: tuple[str, ...]  # the fields that can name it, where `*` is every item of a list
    frozen: Frozen | None = None
    grader_type: str | None = None  # the kind of grader that holds the field, if one does


_GRADERS_WITH_MODELS: list[tuple[str, Head, str, str]] = [
    ("reward model", "score", "reward_models", "reward_model"),
    ("judge", "tokens", "judges", "judge"),
]
_GRADERS_BY_PHASE: dict[Phase, tuple[str, ...]] = {
    # The first path is that of a request to try graders.
    "training": (
        "graders.*.model",
        "algorithm.graders.*.model",
        "algorithm.objective.graders.*.model",
    ),
    "report": ("evaluation.graders.*.model",),
}
ROLES = [
    Role("starting model", "model", ("model",)),
    Role("baseline", "model", ("algorithm.baseline",)),
    *(
        Role(name, "model", paths, Frozen(phase, head, plan_field), grader_type)
        for name, head, plan_field, grader_type in _GRADERS_WITH_MODELS
        for phase, paths in _GRADERS_BY_PHASE.items()
    ),
    Role(
        "teacher",
        "model",
        ("algorithm.teacher", "algorithm.objective.teacher"),
        Frozen("training", "tokens", "teachers"),
    ),
    Role("training data", "data", ("data.train", "data.train.*", "data.train.*.file")),
    Role("held-out data", "data", ("data.eval", "data.eval.*", "data.eval.*.file")),
]


@dataclass(frozen=True)
class Input:
    """One model or data source that a spec names."""

    role: Role
    param: str  # the field that names it, such as `algorithm.graders.0.model`
    value: Any  # a name or an id, or for data perhaps an object such as {"hub": …}
    section: Any  # the part of the spec that holds that field


def inputs_of(spec: Any, kind: Literal["model", "data"]) -> list[Input]:
    """Returns the models or the data sources that a spec names.

    The spec may be a `JobSpec` or a `GraderTrial`, or the JSON in which either is stored.
    """
    return [
        found
        for role in ROLES
        if role.kind == kind
        for path in role.paths
        for found in _find(role, spec, path.split("."), "")
    ]


def _find(role: Role, section: Any, path: list[str], prefix: str) -> Iterator[Input]:
    key, *rest = path
    children: list[tuple[int | str, Any]]
    if key == "*":
        children = list(enumerate(section)) if isinstance(section, list) else []
    else:
        child = _field(section, key)
        children = [] if child is None else [(key, child)]
    for name, child in children:
        if rest:
            yield from _find(role, child, rest, f"{prefix}{name}.")
        elif not isinstance(child, list) and role.grader_type in (None, _field(section, "type")):
            yield Input(role, f"{prefix}{name}", child, section)


def _field(section: Any, name: str) -> Any:
    return section.get(name) if isinstance(section, dict) else getattr(section, name, None)
