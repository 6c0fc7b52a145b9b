"""The commands that set, list, roll back and delete aliases."""

from typing import TYPE_CHECKING, Annotated

import typer

from tunery.commands import base, output, tables
from tunery.commands.base import command

if TYPE_CHECKING:
    from tunery.types import Alias, AliasVersion

aliases = base.group("Give jobs and checkpoints stable names.", name="alias", no_args_is_help=False)
Name = Annotated[str, typer.Argument(metavar="NAME", help="The alias, such as triage-prod.")]


@aliases.callback(invoke_without_command=True)
@command
def _alone(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_aliases(as_json=False)


@aliases.command("set")
@command
def set_alias(
    name: Name,
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A job, a checkpoint or another alias.")
    ],
) -> None:
    """Create an alias, or point it at another model."""
    _show(base.connect().set_alias(name, model))


@aliases.command("list")
@command
def list_aliases() -> None:
    """List aliases, by name."""
    found = list(base.connect().aliases())
    output.emit_list(found)
    rows = (
        [
            a.name,
            a.model,
            a.step,
            a.version,
            a.owner,
            a.shared,
            output.when(a.updated_at),
            a.job_name,
        ]
        for a in found
    )
    header = ["ALIAS", "POINTS AT", "STEP", "VERSION", "OWNER", "SHARED", "MOVED", "NAME"]
    tables.table(header, rows, spare=["MOVED", "SHARED", "OWNER", "VERSION"])


@aliases.command()
@command
def history(name: Name) -> None:
    """List what an alias has pointed at, newest first."""
    found = list(base.connect().alias_history(name))
    output.emit_list(found)
    rows = (
        [v.version, v.model, v.step, v.set_by, output.when(v.created_at), _note(v)] for v in found
    )
    tables.table(["VERSION", "POINTS AT", "STEP", "BY", "SET", "NOTE"], rows, spare=["SET", "BY"])


@aliases.command()
@command
def rollback(
    name: Name,
    to: Annotated[
        int | None, typer.Option(min=1, metavar="VERSION", help="A version from its history.")
    ] = None,
) -> None:
    """Point an alias at its previous model.

    Run again, it goes one model further back."""
    _show(base.connect().rollback_alias(name, to))


@aliases.command()
@command
def delete(name: Name) -> None:
    """Delete an alias and its history. Its model stays."""
    base.connect().delete_alias(name)
    output.emit({"id": name, "object": "alias", "deleted": True})
    output.say(f"Deleted the alias {name}.")


def _show(alias: "Alias") -> None:
    output.emit(alias)
    step = "" if alias.step is None else f", step {alias.step} of {alias.job_id}"
    output.say(f"{alias.name} points at {alias.model}{step} (version {alias.version}).")
    if not alias.shared:
        output.remark(f"Its job is private. For the team to use it: tunery share {alias.name}")


def _note(version: "AliasVersion") -> str:
    notes = [f"back to version {version.restores}"] if version.restores else []
    return ", ".join(notes if version.is_available else [*notes, "no longer available"])
