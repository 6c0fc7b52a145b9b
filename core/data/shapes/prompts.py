"""Reads what precedes a completion: the system message, history, prompt and tools."""

from typing import Any

from core.data.example import Message
from core.data.images import marks
from core.data.shapes import images
from core.data.shapes.cells import Cells
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.ledger import CellPath
from core.data.shapes.tools import parse_tools
from core.data.shapes.turns import (
    Role,
    content_text,
    is_conversation,
    is_transcript,
    is_turn,
    parse_transcript,
    parse_turns,
)
from core.data.shapes.values import as_text, is_blank


def request(cells: Cells) -> tuple[list[Message], list[dict[str, Any]]]:
    """Returns the row's conversation or prompt, and its tools. A pair may carry its own prompt."""
    layout = cells.layout
    tools = parse_tools(cells.get("tools"), cells.place("tools"))
    if layout.template:
        text = layout.template.render(_with_markers(cells))
        return [cells.place("prompt").made({"role": "user", "content": text})], tools
    role = "messages" if "messages" in layout.columns else "prompt"
    if role not in layout.columns:
        is_whole = is_conversation(cells.get("chosen")) and cells.get("chosen")[1:]
        return _about_images(cells) if "images" in layout.columns and not is_whole else [], tools
    addition = cells.get("input")
    if addition is not None and cells.get(role) is None:
        return [_text_turn("user", addition, cells.title("input"), cells.place("input"))], tools
    value, place, title = cells.require(role), cells.place(role), cells.title(role)
    if isinstance(value, dict) and "messages" in value:  # as in OpenAI's preference rows
        wrapper = place.open(value)
        tools = tools or parse_tools(*wrapper.enter("tools"))
        value, place = wrapper.enter("messages")
    messages = (parse_turns if role == "messages" else _prompt_turns)(value, title, place)
    if addition is not None and messages:
        messages[-1]["content"] += "\n\n" + as_text(addition, cells.title("input"))
    return messages, tools


def _with_markers(cells: Cells) -> dict[str, Any]:
    """Returns the row's fields for a prompt template, in which `{image}` places the images."""
    if "images" not in cells.keys:
        return cells.fields
    count = images.placeholders(cells.get("images"), CellPath()).count(marks.OPEN)
    if not count and cells.layout.template and not cells.layout.template.columns:
        cells.require("images")
    return cells.fields | {cells.keys["images"]: marks.MARKER * count}


def _about_images(cells: Cells) -> list[Message]:
    """Returns the prompt of a row that has images and no request: the images alone."""
    cells.require("images")
    return [cells.place("images").made({"role": "user", "content": ""})]


def is_open_transcript(prompt: Any) -> bool:
    """Whether a prompt is a transcript that stops where the assistant is to speak."""
    return is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:")


def with_context(messages: list[Message], cells: Cells, default: str | None) -> list[Message]:
    """Puts the system message and the history before `messages`."""
    if all(message["role"] == "system" for message in messages):
        raise ParseError("The row has no request from the user. Add one or remove the row.")
    opening = messages[:1] if messages[0]["role"] == "system" else []
    system = _system(cells)
    if opening and system and opening[0]["content"] != system:
        raise ParseError(
            f"Two system messages differ: {cells.title('system')} and the first turn. Keep one."
        )
    rest = _history(cells) + messages[len(opening) :]
    system = system or (None if any(turn["role"] == "system" for turn in rest) else default)
    if system and not opening:
        opening = [cells.place("system").made({"role": "system", "content": system})]
    return opening + rest


def _text_turn(role: Role, value: Any, what: str, place: CellPath) -> Message:
    return place.made({"role": role, "content": as_text(value, what)})


def _prompt_turns(prompt: Any, what: str, place: CellPath) -> list[Message]:
    if is_open_transcript(prompt):
        return parse_transcript(prompt, place)[:-1]
    if isinstance(prompt, list) or is_turn(prompt):
        return parse_turns(prompt, what, place)
    return [_text_turn("user", prompt, what, place)]


def _system(cells: Cells) -> str | None:
    system = cells.get("system")
    if system is None:
        return None
    try:
        return content_text(system, cells.place("system"))
    except ParseError as error:
        raise ParseError(f"{cells.title('system')}: {error}") from None


def _history(cells: Cells) -> list[Message]:
    if cells.get("history") is None:
        return []
    title, place = cells.title("history"), cells.place("history")
    history = decoded(cells.get("history"), title)
    if isinstance(history, list) and history and isinstance(history[0], dict):
        return parse_turns(history, title, place)
    messages: list[Message] = []
    for pair, at in place.items(history):
        if not isinstance(pair, list) or len(pair) != 2 or any(map(is_blank, pair)):
            raise ParseError(f"{title} must hold [request, reply] pairs, but has {brief(pair)}.")
        messages.append(_text_turn("user", pair[0], f"A request in {title}", at))
        messages.append(_text_turn("assistant", pair[1], f"A reply in {title}", at))
    return messages
