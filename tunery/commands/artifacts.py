"""The commands download and push, which copy a job's weights elsewhere."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunery.commands import base, output
from tunery.commands.base import Interrupted, JobId
from tunery.commands.files import Overwrite

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.types import Artifact

_WHICH = "merged, adapter, gguf or checkpoint-N. By default merged, if there is one."
ROW_FILES = (".csv", ".jsonl")


def download(
    job: JobId,
    artifact: Annotated[str | None, typer.Argument(metavar="ARTIFACT", help=_WHICH)] = None,
    to: Annotated[
        Path | None,
        typer.Option(
            "--to",
            "-o",
            help="The folder, by default JOB-ARTIFACT; or a .csv or .jsonl for predictions.",
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Download a job's weights or predictions.

    Each file is checked by its SHA-256. Run the command again to resume a download.
    """
    client = base.connect()
    found = client.artifact(job, artifact)
    if to and to.suffix.lower() in ROW_FILES and found.name == "predictions":
        return save_predictions(client, job, to, overwrite)
    folder = to or Path(_folder_name(job, found))
    _fetch(client, job, found, folder, overwrite)
    result = {"object": "download", "job_id": job, "path": str(folder.absolute())}
    output.emit(result | found.model_dump(include={"name", "bytes", "files"}))
    output.remark(f"{len(found.files)} files, {output.size(found.bytes)}, checked by SHA-256.")
    output.say(str(folder))


def save_predictions(client: "Client", job: str, to: Path, overwrite: bool) -> None:
    with output.transfer("Downloading the predictions") as on_progress:
        client.download_predictions(job, to, overwrite=overwrite, on_progress=on_progress)
    output.emit({"object": "download", "job_id": job, "path": str(to.absolute())})
    output.say(str(to))


def push(
    job: JobId,
    repository: Annotated[str, typer.Argument(metavar="REPOSITORY", help="USER/NAME on the hub.")],
    artifact: Annotated[str | None, typer.Option(help=_WHICH)] = None,
    public: Annotated[
        bool, typer.Option("--public", help="Let everyone see it, with the rows its card quotes.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace all that the repository holds.")
    ] = False,
) -> None:
    """Upload a job's weights to the Hugging Face Hub.

    It uses your own token (HF_TOKEN, or `hf auth login`), which the service never sees. The
    repository is private unless you say otherwise."""
    from tunery.commands.hub import Repository

    client = base.connect()
    found = client.artifact(job, artifact)
    if found.name == "predictions":
        raise base.UsageError(f"{job} made predictions, and no weights. Use tunery download.")
    target = Repository.prepare(repository, is_public=public, replace=replace)
    with _on_this_disk(client, job, found) as folder:
        files = {file.name: folder / file.name for file in found.files}
        commit = target.commit(files, f"Upload {found.name} of {job}")
    output.emit(
        {"object": "push", "job_id": job, "artifact": found.name, "repository": target.name}
        | {"url": target.url, "commit": commit, "private": not public}
    )
    output.remark(f"Pushed {found.name} to a {'public' if public else 'private'} repository.")
    output.say(target.url)


@contextmanager
def _on_this_disk(client: "Client", job: str, artifact: "Artifact") -> Iterator[Path]:
    """Yields a local folder with the artifact's files.

    On the service's box that is the artifact's own folder. Elsewhere it is a download, which is
    kept until the push has succeeded.
    """
    from tunery.downloads import holds

    if client.connection.home and holds(Path(artifact.path), artifact.files):
        yield Path(artifact.path)
        return
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "tunery"
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = cache / _folder_name(job, artifact)
    _fetch(client, job, artifact, folder, overwrite=True)
    yield folder
    shutil.rmtree(folder)


def _folder_name(job: str, artifact: "Artifact") -> str:
    return f"{job}-{artifact.name}".replace("/", "-").replace("\\", "-")


def _fetch(client: "Client", job: str, artifact: "Artifact", folder: Path, overwrite: bool) -> None:
    try:
        with output.transfer(f"Downloading {artifact.name}") as on_progress:
            client.download(
                job, folder, artifact=artifact.name, overwrite=overwrite, on_progress=on_progress
            )
    except KeyboardInterrupt:
        raise Interrupted("Interrupted. The same command goes on where it stopped.") from None
