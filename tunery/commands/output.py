"""What commands print. Results go to standard output, and remarks to standard error."""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TextIO

import typer

if TYPE_CHECKING:
    from rich.progress import Progress, ProgressColumn

is_json = False
# Control codes, line separators, the marks that reverse text, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
COLOURS = {
    **dict.fromkeys(["succeeded", "better"], "green"),
    **dict.fromkeys(["failed", "worse", "error"], "red"),
    **dict.fromkeys(["paused", "cancelled", "warn"], "yellow"),
}


class Styled(str):
    """Text whose only control codes are ours."""


def safe(text: str, keep: str = "") -> str:
    """Escapes control characters, so that other people's text cannot control the terminal.

    Names, rows, logs and completions are all such text. The characters in `keep` are left alone.
    """
    if isinstance(text, Styled):
        return text
    return _UNSAFE.sub(lambda found: c if (c := found[0]) in keep else ascii(c)[1:-1], text)


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def has_colour(stream: TextIO) -> bool:
    return is_terminal(stream) and not os.environ.get("NO_COLOR")


def styled(text: str, **style: Any) -> Styled:
    return Styled(typer.style(safe(text), **style) if has_colour(sys.stdout) else safe(text))


def coloured(word: str) -> Styled:
    return styled(word, fg=COLOURS.get(word))


def say(*parts: str) -> None:
    """Prints a line for people. With --json it prints nothing."""
    if not is_json:
        print("".join(map(safe, parts)), flush=True)


def write(text: str) -> None:
    """Prints text with its own line breaks and tabs. With --json it prints nothing."""
    if not is_json:
        print(safe(text, keep="\n\t"), end="", flush=True)


def remark(text: str, end: str = "\n") -> None:
    print(safe(text, keep="\n"), end=end, file=sys.stderr, flush=True)


def complain(text: str, *, is_fault: bool) -> None:
    """Prints why a command ended, to standard error. On a terminal a fault is marked "Error:"."""
    mark = "Error: " * (is_fault and is_terminal(sys.stderr))
    mark = typer.style(mark, fg="red", bold=True) if mark and has_colour(sys.stderr) else mark
    remark(Styled(mark + safe(text, keep="\n")))


def emit(result: Any) -> None:
    """Prints a line of JSON for programs, but only with --json."""
    if is_json:
        print(json.dumps(result, default=lambda model: model.model_dump(mode="json")), flush=True)


def emit_list(items: Sequence[Any], has_more: bool = False) -> None:
    emit({"object": "list", "data": items, "has_more": has_more})


def when(seconds: int | None) -> str | None:
    return None if seconds is None else time.strftime("%F %H:%M", time.localtime(seconds))


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if count < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.{0 if unit == 'B' else 1}f} {unit}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}"


def figure(value: float | None) -> str | None:
    return None if value is None else f"{value:.4g}"


@contextmanager
def bars(*columns: "ProgressColumn") -> Iterator["Progress"]:
    """Shows progress bars, only on a terminal, and clears them afterwards."""
    from rich.console import Console
    from rich.progress import Progress

    with Progress(
        *columns,
        console=Console(stderr=True, soft_wrap=True, markup=False, emoji=False, highlight=False),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),
        disable=is_json or not is_terminal(sys.stderr),
    ) as progress:
        yield progress


@contextmanager
def busy(label: str) -> Iterator[None]:
    from rich.progress import SpinnerColumn, TextColumn, TimeElapsedColumn

    text = TextColumn("{task.description}", markup=False)
    with bars(SpinnerColumn(), text, TimeElapsedColumn()) as progress:
        progress.add_task(safe(label), total=None)
        yield


@contextmanager
def transfer(label: str) -> Iterator[Callable[[int, int], None]]:
    from rich.progress import BarColumn, DownloadColumn, TextColumn, TransferSpeedColumn

    text = TextColumn("{task.description}", markup=False)
    with bars(text, BarColumn(), DownloadColumn(binary_units=True), TransferSpeedColumn()) as bar:
        task = bar.add_task(safe(label), total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
