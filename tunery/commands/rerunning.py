"""The command rerun, which submits a job's spec again."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunery.commands import base, output, submitting
from tunery.commands.base import JobId
from tunery.commands.following import Timeout
from tunery.commands.submitting import Check, Watch

if TYPE_CHECKING:
    from tunery.types import Job


@submitting.changes_spec
def rerun(
    job: JobId,
    current_aliases: Annotated[
        bool,
        typer.Option("--current-aliases", help="Use what the spec's aliases point at now."),
    ] = False,
    watch: Watch = True,
    check: Check = True,
    timeout: Timeout = None,
    **changes: Any,
) -> None:
    """Submit a job's spec again, with any changes.

    The new job starts from the same model and data. To go on from a checkpoint, use retry."""
    earlier = base.connect().job(job)
    spec = _spec_of(earlier)
    for used in earlier.resolved_aliases:
        if current_aliases:
            _assign(spec, used.param, used.alias)
        else:
            output.remark(f"{used.param} is {used.model}, which {used.alias} stood for then.")
    variants = submitting.variants_of(spec, submitting.settings_of(changes))
    submitting.run(variants, watch, check, timeout, submitting.code_of(changes))


def _spec_of(job: "Job") -> dict[str, Any]:
    """Returns the spec as it was submitted, with the job's current name, priority and time limit.

    The new job is no part of the old one's sweep, so that label is dropped.
    """
    spec: dict[str, Any] = job.model_dump()["submitted_spec"]
    spec.get("metadata", {}).pop("sweep", None)
    if job.name != spec.get("name"):
        spec["name"] = job.name
    for field, default in (("priority", "normal"), ("time_limit_seconds", None)):
        if (now := job.spec["resources"][field]) != spec.get("resources", {}).get(field, default):
            spec.setdefault("resources", {})[field] = now
    return spec


def _assign(section: Any, param: str, value: str) -> None:
    *path, field = param.split(".")
    for key in path:
        section = section[int(key) if isinstance(section, list) else key]
    section[field] = value
