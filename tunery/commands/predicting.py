"""The commands predict and evaluate, which run a model without training it."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tunery.commands import artifacts, following, submitting
from tunery.commands.base import UsageError
from tunery.commands.client_graders import Graders, OwnEnvironment, local_code, with_graders
from tunery.commands.files import Overwrite
from tunery.commands.flags import RUNNING_FLAGS
from tunery.commands.following import Timeout
from tunery.commands.submitting import Check, Data, Model, Watch


@submitting.with_spec_flags(RUNNING_FLAGS)
def predict(
    model: Model,
    data: Data,
    to: Annotated[
        Path | None,
        typer.Option("--to", "-o", metavar="FILE", help="Save the rows here, as .csv or .jsonl."),
    ] = None,
    overwrite: Overwrite = False,
    graders: Graders = None,
    watch: Watch = True,
    check: Check = True,
    timeout: Timeout = None,
    **changes: Any,
) -> None:
    """Have a model answer every row of a file.

    A job or a checkpoint is asked as it was trained: with its column mapping, prompt template and
    system prompt. Rows that have a completion of their own are also judged right or wrong."""
    from tunery.client_predictions import check_can_save

    spec = _spec(model, data, {"name": "predict"})
    variants = submitting.variants_of(spec, submitting.settings_of(changes, RUNNING_FLAGS))
    if to:
        if not watch or len(variants) > 1:
            raise UsageError("--to saves the rows of one job that is watched. Use tunery download.")
        if to.suffix.lower() not in artifacts.ROW_FILES:
            raise UsageError("--to takes a file whose name ends in .csv or .jsonl.")
        check_can_save(to, overwrite=overwrite)
    client, jobs = submitting.run(variants, watch, check, timeout, local_code(graders))
    if to:
        artifacts.save_predictions(client, jobs[0].id, to, overwrite)


@submitting.with_spec_flags(RUNNING_FLAGS)
def evaluate(
    model: Model,
    data: Annotated[
        list[str] | None,
        typer.Argument(metavar="DATA", help="As for train. By default a job's own held-out rows."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Compare with this, not with what MODEL started from."),
    ] = None,
    graders: Graders = None,
    environment: OwnEnvironment = None,
    watch: Watch = True,
    check: Check = True,
    timeout: Timeout = None,
    **changes: Any,
) -> None:
    """Compare a model with a baseline on a file.

    For a job or a checkpoint, the rows are read with its column mapping, prompt template and system
    prompt."""
    settings = submitting.settings_of(changes, RUNNING_FLAGS)
    code = local_code(graders, environment)
    code.environment = None  # It is only served: the job that is evaluated names it.
    if not data:
        adds_graders = len(code.graders) + bool(environment) > len(code.handlers)
        if baseline or settings or adds_graders or "/" in model or model.startswith("ckpt-"):
            raise UsageError("Give DATA. Without it, a job's own evaluation is repeated unchanged.")
        client = following.connect_patiently()
        if with_graders(client, spec := client.job(model).spec, code.graders) != spec:
            raise UsageError(f"{model} has no such grader. To grade with a new one, give DATA.")
        submitting.announce(client, [client.evaluate(model)], watch, timeout, code)
        return
    algorithm = {"name": "evaluate"} | ({"baseline": baseline} if baseline else {})
    spec = _spec(model, data, algorithm)
    spec["data"]["inherit"] = True
    submitting.run(submitting.variants_of(spec, settings), watch, check, timeout, code)


def _spec(model: str, data: list[str], algorithm: dict[str, str]) -> dict[str, Any]:
    return {"model": model, "algorithm": algorithm, "data": {"eval": submitting.sources_of(data)}}
