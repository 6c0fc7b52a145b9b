"""The part of a row that comes before its replies: system message, history, request and tools."""

from typing import Any

from core.data.example import Message
from core.data.shapes.cells import Cells
from core.data.shapes.faults import RowError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.tools import parse_tools
from core.data.shapes.turns import (
    content_text,
    is_conversation,
    is_transcript,
    is_turn,
    parse_transcript,
    parse_turns,
)
from core.data.shapes.values import as_text, is_blank


def request(cells: Cells) -> list[Message]:
    """The row's conversation or prompt; empty where a pair carries its own."""
    layout = cells.layout
    if layout.template:
        return [{"role": "user", "content": layout.template.render(cells.fields)}]
    if "messages" in layout.columns:
        return parse_turns(_unwrapped(cells.require("messages")), cells.title("messages"))
    if "prompt" not in layout.columns:
        return []
    if cells.get("prompt") is None and cells.get("input") is not None:
        return [{"role": "user", "content": as_text(cells.get("input"), cells.title("input"))}]
    messages = _prompt_turns(_unwrapped(cells.require("prompt")), cells.title("prompt"))
    if (addition := cells.get("input")) is not None and messages:
        messages[-1]["content"] += "\n\n" + as_text(addition, cells.title("input"))
    return messages


def is_open_transcript(prompt: Any) -> bool:
    """Whether a prompt is a transcript that stops where the assistant is to speak."""
    return is_transcript(prompt) and prompt.rstrip().endswith("\n\nAssistant:")


def with_context(messages: list[Message], cells: Cells, default: str | None) -> list[Message]:
    """Puts the system message and the history before `messages`."""
    if all(message["role"] == "system" for message in messages):
        raise RowError("The row has no request from the user. Add one or remove the row.")
    opening = messages[:1] if messages[0]["role"] == "system" else []
    system = _system(cells)
    if opening and system and opening[0]["content"] != system:
        raise RowError(
            f"Two system messages differ: {cells.title('system')} and the first turn. Keep one."
        )
    rest = _history(cells) + messages[len(opening) :]
    system = system or (None if any(turn["role"] == "system" for turn in rest) else default)
    if system and not opening:
        opening = [{"role": "system", "content": system}]
    return opening + rest


def tools(cells: Cells) -> list[dict[str, Any]]:
    given = cells.get("tools")
    wrapper = cells.get("prompt") or cells.get("messages")
    if given is None and isinstance(wrapper, dict):
        given = wrapper.get("tools")
    return parse_tools(given)


def _unwrapped(value: Any) -> Any:
    """OpenAI's preference rows keep the messages and the tools in one object."""
    return value["messages"] if isinstance(value, dict) and "messages" in value else value


def _prompt_turns(prompt: Any, title: str) -> list[Message]:
    if is_open_transcript(prompt):
        return parse_transcript(prompt)[:-1]
    if isinstance(prompt, list) or is_turn(prompt):
        return parse_turns(prompt, title)
    return [{"role": "user", "content": as_text(prompt, title)}]


def _system(cells: Cells) -> str | None:
    system = cells.get("system")
    if system is None:
        return None
    try:
        return content_text(
            system["content"] if is_turn(system) and "content" in system else system
        )
    except RowError as error:
        raise RowError(f"{cells.title('system')}: {error}") from None


def _history(cells: Cells) -> list[Message]:
    if cells.get("history") is None:
        return []
    title = cells.title("history")
    history = decoded(cells.get("history"), title)
    if is_conversation(history):
        return parse_turns(history, title)
    messages: list[Message] = []
    for pair in history if isinstance(history, list) else [history]:
        if not isinstance(pair, list) or len(pair) != 2 or any(map(is_blank, pair)):
            raise RowError(f"{title} must hold [request, reply] pairs, but has {brief(pair)}.")
        messages.append({"role": "user", "content": as_text(pair[0], f"A request in {title}")})
        messages.append({"role": "assistant", "content": as_text(pair[1], f"A reply in {title}")})
    return messages
