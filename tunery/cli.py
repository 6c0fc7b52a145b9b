"""The `tunery` command. Nothing here may import httpx, rich or YAML before a command runs."""

import sys
from itertools import chain
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from tunery.commands import (
    aliases,
    artifacts,
    backup,
    base,
    chat,
    disk,
    doctor,
    exporting,
    files,
    following,
    hub_token,
    jobs,
    login,
    output,
    plans,
    predicting,
    rerunning,
    service,
    sharing,
    streams,
    submitting,
    team,
)
from tunery.errors import TuneryError
from tunery.installation import installed_versions

_SECTIONS: dict[str, list[base.Command | typer.Typer]] = {
    "Train": [
        submitting.train,
        submitting.tune,
        submitting.submit,
        rerunning.rerun,
        submitting.plan,
        plans.plans,
        files.files,
    ],
    "Follow": [jobs.jobs, jobs.show, following.watch, following.logs, team.queue],
    "Control": [jobs.pause, jobs.resume, jobs.cancel, jobs.retry, jobs.delete],
    "Use the result": [
        *(jobs.report, chat.chat, predicting.predict, predicting.evaluate),
        *(exporting.export, artifacts.download, artifacts.push),
    ],
    "Name and share": [aliases.aliases, sharing.rename, sharing.share],
    "Set up": [login.login, login.logout, hub_token.hub_token, doctor.doctor],
    "Run the service": [
        *(service.serve, service.api, service.worker, exporting.setup),
        *(team.users, team.keys, team.workers),
        *(disk.du, disk.prune, backup.backup, backup.restore),
    ],
}


class _InSections(TyperGroup):
    """Lists the commands in sections. Typer's own panels need rich, which would slow --help."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, members in _SECTIONS.items():
            names = [
                str(m.info.name) if isinstance(m, typer.Typer) else m.__name__ for m in members
            ]
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{name:<9}", self.commands[name].get_short_help_str(80)) for name in names]
                )


app = base.group(
    "A fine-tuning API for a team's GPU box. Settings are TUNERY_* variables.",
    epilog="To begin, run `tunery serve`, and beside it:\n\n\b\n"
    "tunery train HuggingFaceTB/SmolLM2-135M-Instruct sample:tickets",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    pretty_exceptions_enable=False,
    cls=_InSections,
)
for each in chain(*_SECTIONS.values()):
    if isinstance(each, typer.Typer):
        app.add_typer(each)
    else:
        app.command()(base.command(each))


@app.callback(invoke_without_command=True)
@base.command
def _before_any(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        for name, number in installed_versions().items():
            output.emit({"object": "version", "distribution": name, "version": number})
            output.say(f"{name} {number}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        raise base.UsageError("Give a command. `tunery --help` lists them.")


def main() -> None:
    streams.prepare()
    try:
        # On Windows, Typer would otherwise expand *, ? and %NAME% even in a quoted prompt.
        sys.exit(app(prog_name="tunery", standalone_mode=False, windows_expand_args=False))
    except typer.Abort:
        base.fail(TuneryError("Aborted.", code="aborted"))
    except typer.TyperException as error:  # parsing failed, so look for --json by hand
        output.is_json = "--json" in sys.argv
        base.emit_error(base.UsageError(error.format_message()))
        error.show()  # type: ignore[attr-defined]
        sys.exit(base.USAGE)
