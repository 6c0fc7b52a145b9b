"""Prepares the standard streams, so that commands can treat them alike on every system."""

import errno
import io
import os
import sys
from pathlib import Path


def prepare() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed, as by `2>&-`
            setattr(sys, name, Path(os.devnull).open(mode))  # noqa: SIM115
    # On Windows, Python would use a legacy code page for pipes and files, and garble UTF-8.
    encoding = "utf-8" if sys.platform == "win32" else None
    # The locale may not fit a user's text. Undecodable input is passed on for the service to
    # refuse.
    for stream, errors in (
        (sys.stdin, "surrogateescape"),
        (sys.stdout, "backslashreplace"),
        (sys.stderr, "backslashreplace"),
    ):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors=errors)
    if sys.platform == "win32":
        import colorama

        colorama.just_fix_windows_console()  # or an older console would print the colour codes


def is_closed_pipe(error: OSError) -> bool:
    """Returns whether a write failed because its reader has gone. Windows calls that EINVAL."""
    is_windows_kind = sys.platform == "win32" and error.errno == errno.EINVAL and not error.filename
    return isinstance(error, BrokenPipeError) or is_windows_kind
