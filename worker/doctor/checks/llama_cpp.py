"""Checks llama.cpp, which only GGUF exports need."""

from collections.abc import Iterator

from core.export.llama_cpp.programs import SETUP_COMMAND, LlamaCpp, ProgramFailed
from core.settings import Settings
from worker.doctor.checks import Finding, first_line


def check_llama_cpp(settings: Settings) -> Iterator[Finding]:
    found = LlamaCpp(settings.llama_cpp_folder)
    if missing := found.missing():
        if settings.llama_cpp or found.folder.exists():
            fix = f"Run {SETUP_COMMAND}, or set TUNERY_LLAMA_CPP to a built checkout."
            yield Finding("fail", f"{missing[0]} is missing.", fix)
        else:
            fix = f"Run {SETUP_COMMAND}"
            yield Finding("warn", "It is not set up, so GGUF exports are refused.", fix)
        return
    try:
        found.run("llama-server", "--version")
    except (ProgramFailed, OSError) as error:
        fix = f"Build it again, or delete {found.folder} and run {SETUP_COMMAND}"
        yield Finding("fail", f"Its programs do not run: {first_line(error)}.", fix)
    else:
        yield Finding("ok", f"{found.folder} has version {found.version()}.")
