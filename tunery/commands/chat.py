"""The command chat."""

import base64
import mimetypes
import sys
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tunery.commands import base, output
from tunery.commands.base import UsageError
from tunery.errors import TuneryError
from tunery.local_paths import model_name

if TYPE_CHECKING:
    from tunery.client import Client
    from tunery.types import ChatPiece

Messages = list[dict[str, Any]]


def chat(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="A job, checkpoint, alias, hub id or a folder.")
    ],
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="By default standard input, or a conversation."),
    ] = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    temperature: Annotated[float, typer.Option(help="0 takes the likeliest token.")] = 0,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the draws repeat.")] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An image to show before the prompt. Can be repeated."),
    ] = None,
) -> None:
    """Ask a model once, or hold a conversation."""
    images = [_image_part(path) for path in image or []]
    client = base.connect()
    model = model_name(model, Path.cwd())
    settings = {"model": model, "temperature": temperature, "max_tokens": max_tokens, "seed": seed}
    opening = [] if system is None else [{"role": "system", "content": system}]
    if prompt is None and sys.stdin.isatty():
        return _converse(client, opening, images, settings)
    prompt = sys.stdin.read().rstrip("\r\n") if prompt in (None, "-") else prompt
    if not (images or (prompt and prompt.strip())):
        raise UsageError("The prompt is empty.")
    _answer(client, [*opening, _asking(prompt or "", images)], settings)


def _image_part(path: Path) -> dict[str, Any]:
    try:
        content = base64.b64encode(path.expanduser().read_bytes()).decode()
    except OSError as error:
        message = f"{path} cannot be read: {error.strerror}. Give an image file on this computer."
        raise TuneryError(message, code="unreadable_file") from error
    kind = mimetypes.guess_type(path.name)[0] or "application/octet-stream"
    return {"type": "image_url", "image_url": {"url": f"data:{kind};base64,{content}"}}


def _asking(text: str, images: Messages) -> dict[str, Any]:
    return {
        "role": "user",
        "content": [*images, {"type": "text", "text": text}] if images else text,
    }


def _converse(
    client: "Client", opening: Messages, images: Messages, settings: dict[str, Any]
) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` editing and a history)
    end_of_input = "Ctrl-Z, Enter" if sys.platform == "win32" else "Ctrl-D"
    output.remark(f"/reset starts anew, Ctrl-C stops an answer, and {end_of_input} leaves.")
    output.remark("/image FILE adds an image to the next message.")
    messages = opening
    while (line := _ask()) is not None:
        if line.strip() == "/reset":
            messages, images = opening, []
        elif line.startswith("/image "):
            try:
                images = [*images, _image_part(Path(line.removeprefix("/image ").strip(" '\"")))]
            except TuneryError as error:
                output.remark(error.message)
        elif line.strip():
            asked, images = [*messages, _asking(line, images)], []
            try:
                answer = _answer(client, asked, settings)
                messages = [*asked, {"role": "assistant", "content": answer}]
            except KeyboardInterrupt:
                output.remark("Stopped. That turn is forgotten.")
            except TuneryError as error:
                if messages == opening:
                    raise
                base.emit_error(error)  # such as a full context, which /reset fixes
                output.remark(error.message)


def _ask() -> str | None:
    is_shown = sys.stdout.isatty() and not output.is_json
    print("" if is_shown else "> ", end="", file=sys.stderr, flush=True)
    try:
        return input("> " if is_shown else "")
    except EOFError:
        output.remark("")
        return None


def _answer(client: "Client", messages: Messages, settings: dict[str, Any]) -> str:
    if output.is_json:
        output.emit(completion := client.chat(messages=messages, **settings))
        return completion.text
    pieces = client.stream_chat(messages=messages, **settings)
    with output.busy("Waiting for the model"):
        first = next(pieces)
    seen: list[ChatPiece] = []
    try:
        for piece in chain([first], pieces):
            output.remark(piece.reasoning, end="")
            if piece.text and seen and (piece.reasoning or seen[-1].reasoning):
                output.remark("\n")
            seen.append(piece)
            output.write(piece.text)
    finally:
        output.write("\n")
    if seen[-1].finish_reason == "length":
        output.remark("The answer was cut off at the most tokens.")
    return "".join(piece.text for piece in seen)
