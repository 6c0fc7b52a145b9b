"""Finds llama.cpp's converter and programs, and runs a program. This module imports no torch."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from core.errors import TuneryError

CONVERTER = "convert_hf_to_gguf.py"
BUILD = "build"
PROGRAMS = ("llama-quantize", "llama-server", "llama-tokenize")
VERSION_FILE = "VERSION.txt"  # only in a folder that `tunery setup` made
SETUP_COMMAND = "tunery setup llama.cpp"
NEWER_VERSION = "set TUNERY_LLAMA_CPP to a built checkout of a newer llama.cpp"


@dataclass(frozen=True)
class LlamaCpp:
    """A folder that is laid out as a built checkout of llama.cpp."""

    folder: Path

    @classmethod
    def find(cls, folder: Path | None) -> "LlamaCpp":
        """Returns the llama.cpp in the folder, or raises an error that says how to set it up."""
        if folder is None or cls(folder).missing():
            raise TuneryError(
                "A GGUF export needs llama.cpp, which the worker does not have. Run "
                f"`{SETUP_COMMAND}` on the service's box, and try again. It needs no restart.",
                code="llama_cpp_missing",
                param="exports",
            )
        return cls(folder)

    @property
    def converter(self) -> Path:
        return self.folder / CONVERTER

    def program(self, name: str) -> Path:
        return self.folder / BUILD / "bin" / name

    def missing(self) -> list[Path]:
        """Returns the files that a GGUF export needs and that the folder lacks."""
        needed = [self.converter, *map(self.program, PROGRAMS)]
        return [path for path in needed if not os.access(path, os.R_OK)]

    def version(self) -> str:
        if (self.folder / VERSION_FILE).is_file():
            return (self.folder / VERSION_FILE).read_text().strip()
        printed = self.run("llama-server", "--version").stderr.decode(errors="replace")
        return printed.partition("version: ")[2].partition("\n")[0]

    def run(
        self, name: str, *arguments: str | Path, given: bytes = b""
    ) -> subprocess.CompletedProcess[bytes]:
        """Runs a program with `given` as its input, and raises `ProgramFailed` if it fails."""
        command = [self.program(name), *arguments]
        ended = subprocess.run(command, input=given, capture_output=True, env=environment())
        if ended.returncode:
            raise ProgramFailed(name, ended.returncode, ended.stderr)
        return ended


class ProgramFailed(Exception):
    """One of llama.cpp's programs failed. The message quotes the errors that it printed."""

    def __init__(self, name: str, exit_code: int, printed: bytes) -> None:
        lines = printed.decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if re.search("error|failed|assert", line, re.IGNORECASE)]
        ending = " | ".join(line.strip()[:300] for line in errors[:2] or lines[-2:])
        super().__init__(f"{name} ended with code {exit_code}: {ending}")


def environment() -> dict[str, str]:
    """Returns the programs' environment: no GPU, and none of the operator's llama.cpp settings.

    A job has reserved GPU memory for training, and not for llama.cpp.
    """
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return kept | {"CUDA_VISIBLE_DEVICES": "", "GGML_DISABLE_VULKAN": "1"}
