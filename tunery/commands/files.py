"""Data files."""

import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunery.commands import base, output, tables
from tunery.commands.base import command
from tunery.errors import NotFoundError
from tunery.local_paths import STDIN

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.types import File

files = base.group(
    "List, upload, download and delete data files.", name="files", no_args_is_help=False
)
FileId = Annotated[str, typer.Argument(metavar="FILE", help="A file's id.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace files of the same name with other content.")
]


@files.callback(invoke_without_command=True)
@command
def _alone(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_files(as_json=False)


@files.command("list")
@command
def list_files() -> None:
    """List files, newest first."""
    found = list(base.connect().files())
    output.emit_list(found)
    tables.table(
        ["ID", "NAME", "SIZE", "OWNER", "SHARED", "UPLOADED"],
        (
            [f.id, f.filename, output.size(f.bytes), f.owner, f.shared, output.when(f.created_at)]
            for f in found
        ),
        spare=["SHARED", "OWNER"],
    )


@files.command()
@command
def upload(
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file, or - for standard input.")],
) -> None:
    """Upload a file, and print its id.

    A table that names image files, or a folder that holds both, is packed as one zip. The same
    bytes are not sent twice.
    """
    file = upload_shown(base.connect(), Path(STDIN if path == "-" else path))
    output.emit(file)
    output.say(file.id)


@files.command()
@command
def download(
    file_id: FileId,
    to: Annotated[Path, typer.Argument(metavar="TO", help="The file to write.")],
    overwrite: Overwrite = False,
) -> None:
    """Download a file."""
    base.connect().download_file(file_id, to, overwrite=overwrite)
    output.emit({"object": "download", "id": file_id, "path": str(to.absolute())})
    output.say(str(to))


@files.command()
@command
def delete(file_id: FileId) -> None:
    """Delete a file. Jobs that are already planned go on."""
    from tunery.transport import route  # not at the top, since it imports httpx

    client = base.connect()
    warning = None
    with suppress(NotFoundError):  # the deletion below reports this
        warning = client.request("GET", route("files", file_id, "usage"))["warning"]
    if warning and output.is_terminal(sys.stdin) and not output.is_json:
        typer.confirm(f"{warning} Delete it?", abort=True, err=True)
    elif warning:
        output.remark(f"Warning: {warning}")
    client.delete_file(file_id)
    output.emit({"id": file_id, "object": "file", "deleted": True})
    output.say(f"Deleted {file_id}.")


def upload_shown(client: "Client", path: Path) -> "File":
    with output.transfer(f"Uploading {path.name}") as on_progress:
        return client.upload(path, on_progress=on_progress, with_images=True)
