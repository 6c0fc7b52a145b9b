"""The commands export and setup, which make a GGUF file of a job and install what that needs."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from tunery.commands import artifacts, output, submitting
from tunery.commands.base import UsageError
from tunery.commands.client_graders import local_code
from tunery.commands.files import Overwrite
from tunery.commands.flags import FLAGS
from tunery.commands.following import Timeout
from tunery.commands.service import module, result_of
from tunery.commands.submitting import Check, Model, Watch

_FLAGS = {
    "quantization": ("gguf_quantization", "TYPE", "Q8_0 (the default), Q4_K_M, BF16 or another."),
    "dtype": ("export_dtype", "DTYPE", "The precision of the merged weights."),
    **{name: FLAGS[name] for name in ("priority", "name")},
}


@submitting.with_spec_flags(_FLAGS)
def export(
    model: Model,
    artifact: Annotated[str, typer.Argument(metavar="FORMAT", help="gguf or merged.")] = "gguf",
    to: Annotated[
        Path | None, typer.Option("--to", "-o", metavar="FOLDER", help="Download it there.")
    ] = None,
    overwrite: Overwrite = False,
    watch: Watch = True,
    check: Check = True,
    timeout: Timeout = None,
    **changes: Any,
) -> None:
    """Export a model for Ollama and llama.cpp.

    A new job writes the export and checks it. Several types, such as --quantization Q8_0,Q4_K_M,
    make one job each."""
    spec = {"model": model, "algorithm": "merge", "exports": [artifact]}
    variants = submitting.variants_of(spec, submitting.settings_of(changes, _FLAGS))
    if to and (not watch or len(variants) > 1):
        raise UsageError("--to saves the export of one job that is watched. Use tunery download.")
    _, jobs = submitting.run(variants, watch, check, timeout, local_code(None))
    if to:
        artifacts.download(jobs[0].id, artifact, to, overwrite)


def setup(
    what: Annotated[Literal["llama.cpp"], typer.Argument(metavar="llama.cpp")],
    channel: Annotated[
        str, typer.Option(metavar="URL", help="A mirror of conda-forge to download from.")
    ] = "conda-forge",
) -> None:
    """Install llama.cpp on this box, for GGUF exports.

    A pinned version goes into TUNERY_LLAMA_CPP, or else TUNERY_HOME/llama.cpp. It downloads 250 MB,
    checks their hashes, and installs no Python package."""
    command = module("worker.setup_llama_cpp", channel)
    result = result_of(command, f"Setting up {what}")
    output.emit(result)
    has = "now has" if result["changed"] else "already has"
    output.say(f"{result['path']} {has} {what} {result['version']}.")
