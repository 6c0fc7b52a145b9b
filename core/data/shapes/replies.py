"""Reads a row's completions: a single one, a pair, a ranking, or one with a label."""

from typing import Any

from core.data.example import Message
from core.data.shapes.cells import Cells
from core.data.shapes.faults import ParseError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.ledger import CellPath
from core.data.shapes.prompts import is_open_transcript
from core.data.shapes.turns import is_conversation, is_transcript, is_turn, parse_turns
from core.data.shapes.values import as_label, as_text, is_blank, written
from core.fixes import propose

Turns = list[Message]

_RANKED_TEXT_KEYS = ("content", "text", "response", "answer", "completion", "output", "value")


def completion(cells: Cells, prompt: Turns) -> Turns:
    title = cells.title("completion")
    reply = _reply(cells.require("completion"), title, cells.place("completion"), cells)
    if reply[: len(prompt)] == prompt:
        reply = reply[len(prompt) :]
    elif reply and reply[0]["role"] != "assistant":  # it may repeat the end of the prompt
        reply = reply[_overlap(prompt, reply) :]
    _check_joins(prompt, reply, title)
    return reply


def add_reasoning(cells: Cells, reply: Message) -> None:
    """Sets the last completion's reasoning from the reasoning column, if that has any text."""
    if (reasoning := cells.get("reasoning")) is None:
        return
    title = cells.title("reasoning")
    if reply["role"] != "assistant":
        raise ParseError(f"The row does not end with a reply that {title} could precede. Add one.")
    if "reasoning_content" in reply or "</think>" in reply["content"]:
        raise ParseError(f"The reply has reasoning of its own, and {title} has more. Keep one.")
    reply["reasoning_content"] = as_text(reasoning, title)
    cells.ledger.origin(reply).keys["reasoning_content"] = cells.place("reasoning").path


def label(cells: Cells) -> bool:
    value = cells.require("label")
    is_good = as_label(value)
    if is_good is None:
        raise ParseError(
            f"{cells.title('label')} must be true (good) or false (bad), but is {brief(value)}."
        )
    return is_good


def split_last_reply(messages: Turns) -> tuple[Turns, Turns]:
    """Splits a conversation after the user's last turn, into the prompt and the completion."""
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked or messages[-1]["role"] != "assistant":
        raise ParseError("The conversation must have a user's turn, and end with a reply to judge.")
    return messages[: asked[-1] + 1], messages[asked[-1] + 1 :]


def compared(cells: Cells, prompt: Turns) -> tuple[Turns, list[Turns]]:
    """Returns the shared prompt of a pair or a ranking, and its completions from best to worst."""
    layout = cells.layout
    if layout.shape == "ranking":
        given = [(value, cells.title("ranked"), place) for value, place in _ranking(cells)]
    else:
        roles = [role for role in ("chosen", "rejected") if role in layout.columns]
        given = [(cells.require(role), cells.title(role), cells.place(role)) for role in roles]
    titles = [title for _, title, _ in given]
    sides = [
        parse_turns(*side) if is_transcript(side[0]) else _reply(*side, cells) for side in given
    ]
    if len(sides) == 1:  # ms-swift's form: the conversation ends with the chosen completion
        is_whole = sides[0] and sides[0][0]["role"] != "assistant"
        prompt, chosen = ([], prompt) if is_whole else split_last_reply(prompt)
        sides, titles = [chosen, *sides], [cells.title("messages"), *titles]
    if all(side and side[0]["role"] in ("system", "user") for side in sides):
        prompt, sides = _split_shared(sides, prompt)
    elif sides[0] and prompt[-len(sides[0]) :] == sides[0]:
        prompt = prompt[: -len(sides[0])]  # the conversation repeats the better completion
    for side, title in zip(sides, titles, strict=True):
        _check_joins(prompt, side, title)
    return prompt, sides


def _reply(value: Any, title: str, place: CellPath, cells: Cells) -> Turns:
    if is_turn(value) or is_conversation(value):
        return parse_turns(value, title, place)
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        raise ParseError(
            f"{title} must be one reply, but is the list {brief(value)}. Write it as text, or, "
            "if these are replies from best to worst, name the column as data.columns.ranked."
        )
    text = written(value)
    if is_open_transcript(cells.get("prompt")):
        text = text.removeprefix(" ")  # the space belongs to "Assistant: "
    return [place.made({"role": "assistant", "content": text})]


def _check_joins(prompt: Turns, reply: Turns, title: str) -> None:
    if not prompt:
        raise ParseError(
            f"{title} has no prompt before it. Name its column in data.columns.prompt."
        )
    if not reply or reply[0]["role"] != "assistant" or reply[-1]["role"] != "assistant":
        raise ParseError(f"After the prompt, {title} must start and end with an assistant's turn.")


def _split_shared(sides: list[Turns], prompt: Turns) -> tuple[Turns, list[Turns]]:
    """Splits whole conversations into their shared prompt and their completions.

    The cut is at the first turn in which they differ, never inside a turn.
    """
    last = min(len(side) for side in sides) - 1
    cut = next((i for i in range(last) if any(side[i] != sides[0][i] for side in sides)), last)
    if any(side[cut]["role"] != "assistant" for side in sides):
        raise ParseError(
            f"The conversations part or end at turn {cut + 1}, which is not the assistant's, so "
            "they are not replies to one prompt. Make them agree up to a reply."
        )
    system, shared = _split_system(sides[0][:cut])
    prompt_system, history = _split_system(prompt)
    # The conversations may repeat only the prompt's last turns. Its earlier turns then come first.
    repeated = _overlap(history, sides[0][len(system) :])
    shared = (system or prompt_system) + (history[:-repeated] if repeated else []) + shared
    asked = [turn["content"].strip() for turn in prompt if turn["role"] == "user"]
    if asked and not any(asked[-1] in turn["content"] for turn in sides[0]):
        raise ParseError(
            "The replies are whole conversations, but the row's prompt is not in them. To "
            "go by the conversations alone, set "
            + propose("data.columns.prompt", "", '"prompt": "" in data.columns')
            + "."
        )
    return shared, [side[cut:] for side in sides]


def _split_system(messages: Turns) -> tuple[Turns, Turns]:
    count = 1 if messages and messages[0]["role"] == "system" else 0
    return messages[:count], messages[count:]


def _overlap(before: Turns, after: Turns) -> int:
    """Returns how many of the last turns of `before` are repeated at the start of `after`."""
    ends, starts = (
        [(turn["role"], turn["content"].strip()) for turn in turns] for turns in (before, after)
    )
    counts = range(min(len(ends), len(starts)), 0, -1)
    return next((n for n in counts if ends[-n] == starts[0] and ends[-n:] == starts[:n]), 0)


def _ranking(cells: Cells) -> list[tuple[Any, CellPath]]:
    title = cells.title("ranked")
    given = decoded(cells.require("ranked"), title)
    if not isinstance(given, list) or len(given) < 2:
        raise ParseError(
            f"{title} must list two or more replies, best first, but is {brief(given)}."
        )
    items = cells.place("ranked").items(given)
    for key in ("rank", "score"):
        if any(isinstance(item, dict) and key in item for item in given):
            items = [_without_mark(key, *item) for item in _sorted_by(key, items, title)]
            break
    if any(is_blank(item) for item, _ in items):
        raise ParseError(f"{title} has an empty reply. Fill it in or remove it.")
    return items


def _sorted_by(
    key: str, items: list[tuple[Any, CellPath]], title: str
) -> list[tuple[Any, CellPath]]:
    marks = [item.get(key) if isinstance(item, dict) else None for item, _ in items]
    if not all(isinstance(mark, int | float) for mark in marks) or len(set(marks)) < len(marks):
        raise ParseError(f"Each reply in {title} needs its own number as '{key}': {brief(marks)}.")
    return sorted(items, key=lambda item: item[0][key], reverse=key == "score")


def _without_mark(key: str, item: dict[str, Any], place: CellPath) -> tuple[Any, CellPath]:
    """Returns the completion from an object that also holds its rank or score."""
    rest = {name: value for name, value in item.items() if name != key}
    return (rest, place) if is_turn(rest) else place.open(rest).enter(*_RANKED_TEXT_KEYS)
