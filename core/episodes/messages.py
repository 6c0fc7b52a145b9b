"""Turns what an environment returns into chat messages. Each function raises RowError for a value
that cannot be used."""

from typing import Any, cast

from core.data.example import Message
from core.data.shapes.faults import ParseError
from core.data.shapes.turns import parse_turns
from core.data.template import RowError


def opening_messages(prompt: list[Message], result: dict[str, Any]) -> list[Message]:
    """Returns an episode's prompt, given the result of `reset`.

    A text is added to the row's prompt, and a list of messages replaces it.
    """
    observation = result["observation"]
    if not observation:
        return prompt
    if isinstance(observation, str):
        *earlier, last = prompt
        return [*earlier, cast(Message, {**last, "content": f"{last['content']}\n\n{observation}"})]
    try:
        messages = parse_turns(observation, "messages")
    except ParseError as error:
        raise RowError(f"`reset` returned messages that cannot be read: {error}") from None
    if not messages or messages[-1]["role"] not in ("user", "tool"):
        raise RowError("The messages that `reset` returns must end with the user's, or a tool's.")
    return messages


def replies_to(message: Message, observation: list[dict[str, str]]) -> list[Message]:
    """Returns the messages of a step's observation. Its tool results answer the calls in order."""
    calls = iter(message.get("tool_calls", ()))
    replies: list[Message] = []
    for each in observation:
        if each["role"] == "user":
            replies.append({"role": "user", "content": each["content"]})
            continue
        call = next(calls)
        name, call_id = call["function"]["name"], call["id"]
        replies.append(
            {"role": "tool", "content": each["content"], "name": name, "tool_call_id": call_id}
        )
    return replies
