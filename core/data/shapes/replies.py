"""Replies: one completion, the sides of a pair or a ranking, or a reply with its label."""

from typing import Any

from core.data.example import Message
from core.data.shapes.cells import Cells
from core.data.shapes.faults import RowError, brief
from core.data.shapes.json_values import decoded
from core.data.shapes.prompts import is_open_transcript
from core.data.shapes.turns import is_conversation, is_transcript, is_turn, parse_turns
from core.data.shapes.values import as_label, is_blank, written

Turns = list[Message]

_RANKED_TEXT_KEYS = ("content", "text", "response", "answer", "completion", "output", "value")


def completion(cells: Cells, prompt: Turns) -> Turns:
    title = cells.title("completion")
    reply = _reply(cells.require("completion"), title, cells)
    if reply[: len(prompt)] == prompt:
        reply = reply[len(prompt) :]
    _check_joins(prompt, reply, title)
    return reply


def label(cells: Cells) -> bool:
    value = cells.require("label")
    is_good = as_label(value)
    if is_good is None:
        raise RowError(
            f"{cells.title('label')} must be true (good) or false (bad), but is {brief(value)}."
        )
    return is_good


def split_last_reply(messages: Turns) -> tuple[Turns, Turns]:
    """A conversation's prompt, and all that follows the user's last turn."""
    asked = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not asked or messages[-1]["role"] != "assistant":
        raise RowError("A labelled row must have a user's turn and end with the assistant's reply.")
    return messages[: asked[-1] + 1], messages[asked[-1] + 1 :]


def compared(cells: Cells, prompt: Turns) -> tuple[Turns, list[Turns]]:
    """The shared prompt, and the replies from best to worst."""
    if cells.layout.shape == "ranking":
        given = [(value, cells.title("ranked")) for value in _ranking(cells)]
    else:
        given = [(cells.require(role), cells.title(role)) for role in ("chosen", "rejected")]
    sides = [
        parse_turns(value, title) if is_transcript(value) else _reply(value, title, cells)
        for value, title in given
    ]
    if all(side and side[0]["role"] in ("system", "user") for side in sides):
        prompt, sides = _split_shared(sides, prompt)
    elif sides[0] and prompt[-len(sides[0]) :] == sides[0]:
        prompt = prompt[: -len(sides[0])]  # the conversation column repeats the better reply
    for side, (_, title) in zip(sides, given, strict=True):
        _check_joins(prompt, side, title)
    return prompt, sides


def _reply(value: Any, title: str, cells: Cells) -> Turns:
    if is_turn(value) or is_conversation(value):
        return parse_turns(value, title)
    if isinstance(value, list) and not any(isinstance(item, dict) for item in value):
        raise RowError(
            f"{title} must be one reply, but is the list {brief(value)}. Write it as text, or, "
            "if these are replies from best to worst, name the column as data.columns.ranked."
        )
    text = written(value)
    if is_open_transcript(cells.get("prompt")):
        text = text.removeprefix(" ")  # the space belongs to "Assistant: "
    return [{"role": "assistant", "content": text}]


def _check_joins(prompt: Turns, reply: Turns, title: str) -> None:
    if not prompt:
        raise RowError(f"{title} has no prompt before it. Name its column in data.columns.prompt.")
    if not reply or reply[0]["role"] != "assistant" or reply[-1]["role"] != "assistant":
        raise RowError(f"After the prompt, {title} must start and end with an assistant's turn.")


def _split_shared(sides: list[Turns], prompt: Turns) -> tuple[Turns, list[Turns]]:
    """Cuts whole conversations at the first turn where they part, never inside a turn."""
    last = min(len(side) for side in sides) - 1
    cut = next((i for i in range(last) if any(side[i] != sides[0][i] for side in sides)), last)
    if any(side[cut]["role"] != "assistant" for side in sides):
        raise RowError(
            f"The conversations part or end at turn {cut + 1}, which is not the assistant's, so "
            "they are not replies to one prompt. Make them agree up to a reply."
        )
    shared = sides[0][:cut]
    if prompt and prompt[0]["role"] == "system" and shared and shared[0]["role"] != "system":
        shared = [prompt[0], *shared]
    asked = [turn["content"].strip() for turn in prompt if turn["role"] == "user"]
    if asked and not any(asked[-1] in turn["content"] for turn in sides[0]):
        raise RowError(
            "The replies are whole conversations, but the row's prompt is not in them. To go by "
            'the conversations alone, set "prompt": "" in data.columns.'
        )
    return shared, [side[cut:] for side in sides]


def _ranking(cells: Cells) -> list[Any]:
    title = cells.title("ranked")
    items = decoded(cells.require("ranked"), title)
    if not isinstance(items, list) or len(items) < 2:
        raise RowError(f"{title} must list two or more replies, best first, but is {brief(items)}.")
    for key, highest_first in (("rank", False), ("score", True)):
        if any(isinstance(item, dict) and key in item for item in items):
            items = _sorted_by(key, items, highest_first, title)
            break
    if any(map(is_blank, items)):
        raise RowError(f"{title} has an empty reply. Fill it in or remove it.")
    return items


def _sorted_by(key: str, items: list[Any], highest_first: bool, title: str) -> list[Any]:
    marks = [item.get(key) if isinstance(item, dict) else None for item in items]
    if not all(isinstance(mark, int | float) for mark in marks) or len(set(marks)) < len(marks):
        raise RowError(f"Each reply in {title} needs its own number as '{key}': {brief(marks)}.")
    ordered = sorted(items, key=lambda item: item[key], reverse=highest_first)
    return [
        item if is_turn(item) else next((item[k] for k in _RANKED_TEXT_KEYS if k in item), None)
        for item in ordered
    ]
