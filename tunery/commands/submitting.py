"""The commands train, tune, submit and plan."""

import json
import re
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunery.commands import base, files, following, mapping, output, spec_hints, views
from tunery.commands.base import Command, Interrupted, UsageError
from tunery.commands.client_graders import (
    Graders,
    LocalCode,
    OwnEnvironment,
    local_code,
    serving,
    with_environment,
    with_graders,
)
from tunery.commands.flags import FLAGS
from tunery.commands.following import Timeout
from tunery.commands.naming import Names
from tunery.errors import TuneryError
from tunery.local_paths import (
    DATA_FIELDS,
    STDIN,
    anchored,
    is_trained,
    named_source,
    with_listed_sources,
    with_uploads,
)

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.commands.sweeps import Variant
    from tunery.types import Job, Plan

Flags = dict[str, tuple[str, str, str]]
_DECIDE_THE_SOURCES = (*DATA_FIELDS, "data.format")
_ALIASES = {"lr": ["--learning-rate"]}
_DATA = "A local file, an upload's id, hub:NAME, predictions:JOB or sample:tickets."
_DATA += " Several, a glob or a folder make a mix, in which each text file is one document."
Model = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="A hub id, a folder, a job, a checkpoint or an alias."),
]
Data = Annotated[list[str], typer.Argument(metavar="DATA...", help=_DATA)]
Sets = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="FIELD=VALUE",
        help="Any field of the spec: lora.alpha=64. Commas make a sweep: lora.r=8,32. "
        "Brackets make one list: 'lora.targets=[q_proj,v_proj]'.",
    ),
]
Full = Annotated[bool | None, typer.Option("--full", help="Train all weights, not an adapter.")]
Watch = Annotated[bool, typer.Option("--watch/--detach", help="Follow the job, or print its id.")]
Check = Annotated[
    bool, typer.Option("--plan/--no-plan", help="Have each spec planned before any is submitted.")
]


def with_spec_flags(flags: Flags, **others: Any) -> Callable[[Command], Command]:
    """Returns a decorator that gives a command these flags, some other options, and --set."""
    options: dict[str, Any] = {}
    for name, (_, metavar, help) in flags.items():
        spellings = [f"--{name.replace('_', '-')}", *_ALIASES.get(name, [])]
        option = typer.Option(*spellings, metavar=metavar, help=help)
        # a list, so that a repeated flag can be refused
        options[name] = Annotated[list[str] | None, option]
    return partial(base.with_options, options=options | others | {"sets": Sets}, default=None)


changes_spec = with_spec_flags(FLAGS, full=Full, graders=Graders, environment=OwnEnvironment)


@changes_spec
def train(
    model: Model,
    data: Data,
    watch: Watch = True,
    check: Check = True,
    timeout: Timeout = None,
    **changes: Any,
) -> None:
    """Upload data, show the plan, train and follow."""
    run(
        variants_of(_pair(model, data), settings_of(changes)),
        watch,
        check,
        timeout,
        code_of(changes),
        offers_mapping=True,
    )


@changes_spec
def tune(
    model: Model,
    data: Data,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="The held-out metric that ranks the trials.")
    ] = None,
    watch: Watch = True,
    check: Check = True,
    timeout: Timeout = None,
    **changes: Any,
) -> None:
    """Try several settings, and export the best.

    Values that are joined by commas make the grid: --lr 1e-4,1e-3 --lora-r 8,32. Without any, five
    learning rates around the default are tried. The worse trials are stopped early."""
    from tunery.commands import sweeps

    settings = settings_of(changes)
    sweeps.check_each_is_set_once(settings)
    grid = {field: values for field, values in settings if len(values) > 1}
    fixed = variants_of(_pair(model, data), [each for each in settings if each[0] not in grid])
    code = code_of(changes)
    client, [variant] = _prepared(fixed, watch, check, timeout, code, offers_mapping=True)
    sweep = client.submit_sweep(variant.spec, grid or None, metric=metric)
    output.emit(sweep)
    if watch:
        output.say(f"Submitted {sweep.id}, with {len(sweep.trials)} trials.")
        with serving(client, [trial.id for trial in sweep.trials], code):
            following.follow_sweep(client, sweep.id, timeout)
    else:
        output.say(sweep.id)
        output.remark(f"Follow it with: tunery watch {sweep.id}{code.flags}")


@changes_spec
def submit(
    spec: Annotated[
        str, typer.Argument(metavar="SPEC", help="A YAML or JSON file, or - for standard input.")
    ],
    watch: Annotated[
        bool | None, typer.Option("--watch/--detach", help="Follow the job, or print its id.")
    ] = None,
    check: Check = True,
    timeout: Timeout = None,
    **changes: Any,
) -> None:
    """Submit a spec, and print the job's id.

    Local paths in the spec are relative to its folder, and data files are uploaded. With
    --grader NAME=FILE or --environment, it stays to run that code and follows the job.
    """
    code = code_of(changes)
    watch = bool(code.handlers) if watch is None else watch
    run(variants_of(_read(spec), settings_of(changes)), watch, check, timeout, code)


@changes_spec
def plan(
    what: Annotated[
        str, typer.Argument(metavar="SPEC|JOB|MODEL", help="A spec's file, a job, or a model.")
    ],
    data: Annotated[
        list[str] | None, typer.Argument(metavar="DATA...", help=f"After a model. {_DATA}")
    ] = None,
    rows: Annotated[int, typer.Option(min=0, help="How many of the first rows to show.")] = 3,
    **changes: Any,
) -> None:
    """Show what would be trained, and queue nothing."""
    names = Names(base.connect)
    if data:
        what = names.model(what)
    elif what != "-" and not Path(what).is_file():
        what = names.whole_job(what)
    if not data and is_trained(what):
        if any(changes.values()):
            raise UsageError("A job's plan cannot be changed. To start from the job, give DATA.")
        plans = {"": _plan_of(base.connect().job(what))}
    else:
        if not data and what != "-" and (Path(what).is_dir() or not Path(what).exists()):
            message = f"There is no spec file {what}. After a model, give DATA."
            raise TuneryError(message, code="unreadable_file")
        variants = variants_of(_pair(what, data) if data else _read(what), settings_of(changes))
        client = base.connect()
        variants = _graded(client, variants, code_of(changes))
        plans = {each.label: _plan(client, each) for each in _uploaded(client, variants)}
    views.show_plans(plans, rows)
    if "" in plans:
        output.emit(plans[""])
    else:
        output.emit_list(list(plans.values()))


def code_of(changes: dict[str, Any]) -> LocalCode:
    """Loads the code that a command's flags name."""
    return local_code(changes["graders"], changes["environment"])


def _graded(client: "Client", variants: "list[Variant]", code: LocalCode) -> "list[Variant]":
    def changed(spec: dict[str, Any]) -> dict[str, Any]:
        return with_graders(client, with_environment(spec, code.environment), code.graders)

    return [each._replace(spec=changed(each.spec)) for each in variants]


def _prepared(
    variants: "list[Variant]",
    watch: bool,
    check: bool,
    timeout: float | None,
    code: LocalCode,
    *,
    offers_mapping: bool = False,
) -> "tuple[Client, list[Variant]]":
    """Uploads the specs' data and shows their plans. Returns the specs as they are to be sent."""
    if timeout is not None and not watch:
        raise UsageError("--timeout bounds the watching. Give --watch too.")
    client = following.connect_patiently()
    try:
        variants = _uploaded(client, _graded(client, variants, code))
        plans = _checked(client, variants) if check else {}
        if offers_mapping and any(mapping.suggestions(each) for each in plans.values()):
            variants = mapping.with_suggested_columns(variants, plans)
            plans = _checked(client, variants)
    except (KeyboardInterrupt, typer.Abort):
        raise Interrupted("Interrupted. Nothing was submitted.") from None
    if plans and watch:
        views.show_plans(plans, rows=1)
        output.say()
        for each in plans.values():
            output.emit(each)
    for warning in [] if watch else views.warnings_of(plans):
        output.remark(f"Warning: {warning}")
    return client, variants


def run(
    variants: "list[Variant]",
    watch: bool,
    check: bool,
    timeout: float | None,
    code: LocalCode,
    *,
    offers_mapping: bool = False,
) -> "tuple[Client, list[Job]]":
    """Uploads, plans and submits the specs, and follows their jobs if `watch` is set."""
    client, variants = _prepared(
        variants, watch, check, timeout, code, offers_mapping=offers_mapping
    )
    jobs = _submitted(client, variants)
    announce(client, jobs, watch, timeout, code)
    return client, jobs


def announce(
    client: "Client", jobs: "list[Job]", watch: bool, timeout: float | None, code: LocalCode
) -> None:
    """Prints the jobs that were submitted, and follows them if `watch` is set."""
    is_sweep = len(jobs) > 1
    output.emit(views.group_of(client, jobs) if is_sweep else jobs[0])
    if watch:
        if not is_sweep:
            output.say(f"Submitted {jobs[0].id}: {views.page_of(client, jobs)}")
        with serving(client, [job.id for job in jobs], code):
            following.follow(client, jobs, timeout, is_group=is_sweep)
    else:
        for job in jobs:
            output.say(job.id)
        output.remark(f"Follow it with: tunery watch {views.handle_of(jobs)}{code.flags}")


def _pair(model: str, data: list[str]) -> dict[str, Any]:
    return {"model": model, "data": {"train": sources_of(data)}}


def sources_of(data: list[str]) -> Any:
    """Returns what the DATA arguments name: one source, or a list of them."""
    return [source_of(each) for each in data] if len(data) > 1 else source_of(data[0])


def source_of(data: Any) -> Any:
    if data == "-":
        return STDIN
    return (named_source(data) if isinstance(data, str) else None) or data


def _read(name: str) -> dict[str, Any]:
    from tunery.commands.spec_text import read_spec

    is_file = name != "-" and Path(name).is_file() and not name.startswith("/dev/")
    return anchored(read_spec(name), Path(name).parent if is_file else Path.cwd())


def settings_of(changes: dict[str, Any], flags: Flags = FLAGS) -> list[tuple[str, list[Any]]]:
    """Returns each field that the flags set, with its values."""
    from tunery.commands import sweeps

    given = [
        f"{field}={json.dumps(text) if flag.endswith('_column') else text}"
        for flag, (field, *_) in flags.items()
        for text in changes[flag] or []
    ]
    given += (changes["sets"] or []) + (["lora=null"] if changes.get("full") else [])
    return [
        (key, [*map(source_of, values)] if key in DATA_FIELDS else values)
        for key, values in map(sweeps.split_setting, given)
    ]


def variants_of(spec: dict[str, Any], settings: list[tuple[str, list[Any]]]) -> "list[Variant]":
    from tunery.commands import sweeps

    if any(re.match(r"data\.(train|eval)\.\d", key) for key, _ in settings):
        # A source's number counts the files of a glob or a folder, as it does in the plan.
        first = [(key, values[:1]) for key, values in settings if key in _DECIDE_THE_SOURCES]
        spec = with_listed_sources(sweeps.variants(spec, first)[0].spec, _warn)
        settings = [each for each in settings if each not in first]
    variants = sweeps.variants(spec, settings)
    for doubt in dict.fromkeys(
        doubt for each in variants for doubt in spec_hints.doubts(each.spec)
    ):
        _warn(doubt)
    return variants


def _warn(warning: str) -> None:
    output.remark(f"Warning: {warning}")


def _uploaded(client: "Client", variants: "list[Variant]") -> "list[Variant]":
    warn = cache(_warn)
    for variant in variants:  # report a missing file before uploading a large one
        with_uploads(variant.spec, str, warn)
    upload = cache(lambda path: files.upload_shown(client, path).id)
    names = Names(lambda: client)
    return [
        each._replace(spec=with_uploads(names.in_spec(each.spec), upload, warn))
        for each in variants
    ]


def _checked(client: "Client", variants: "list[Variant]") -> "dict[str, Plan]":
    """Returns each variant's plan, by label.

    With no worker there are no plans, but the service still checks each spec's fields.
    """
    plans = {}
    for variant in variants:
        try:
            plans[variant.label] = _plan(client, variant)
        except TuneryError as error:
            if error.code != "no_worker":
                error.message += " Nothing was submitted." if variant.label else ""
                raise
    if len(plans) < len(variants):
        output.remark("No worker is running, so the model and the data are checked once one is.")
    return plans


def _plan(client: "Client", variant: "Variant") -> "Plan":
    with spec_hints.explained(variant), output.busy(f"Planning {variant.label}"):
        return client.plan(variant.spec)


def _plan_of(job: "Job") -> "Plan":
    if job.plan is None:
        raise TuneryError(f"{job.id} ({job.status}) has no plan.", code="not_found")
    return job.plan


def _submitted(client: "Client", variants: "list[Variant]") -> "list[Job]":
    jobs: list[Job] = []
    try:
        for variant in variants:
            with spec_hints.explained(variant):
                jobs.append(client.submit(variant.spec))
    except (TuneryError, KeyboardInterrupt) as stop:
        error = stop if isinstance(stop, TuneryError) else Interrupted()
        if jobs:
            error.message += (
                f" {len(jobs)} of the {len(variants)} jobs were submitted, and go on. To stop "
                f"them: tunery cancel {' '.join(job.id for job in jobs)}"
            )
        if error.status is None:
            error.message += "\nThe last request may have arrived: see `tunery jobs`."
        raise error from None
    return jobs
