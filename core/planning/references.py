"""What the report needs to know of the rows' own completions: their kind and their length."""

from dataclasses import replace

from core.data.chat import ChatFormat
from core.data.example import Example
from core.data.prompts import prompt_and_reference, reference_message
from core.data.template import RowError
from core.graders.automatic import detect_kind
from core.spec.report import CompletionKind

KIND_SAMPLE = 2000  # The kind is found from this many rows at the start of the file.


def kind_of(examples: list[Example]) -> CompletionKind | None:
    """Returns the kind of the examples' completions. A call counts even if other turns follow."""

    def detect(some: list[Example]) -> CompletionKind | None:
        return detect_kind(filter(None, map(reference_message, some)))

    has_calls = detect([up_to_last_call(example) for example in examples]) == "tool_calls"
    return "tool_calls" if has_calls else detect(examples)


def up_to_last_call(example: Example) -> Example:
    """Ends a conversation at its last tool call, which the model is then asked to make."""
    calls = [
        at
        for at, message in enumerate(example.messages)
        if message.get("tool_calls") and "weight" not in message
    ]
    if example.replies or not calls:
        return example
    return replace(example, messages=example.messages[: calls[-1] + 1])


def as_written(example: Example, chat: ChatFormat) -> str:
    """Returns the row's own completion as the model would write it, with thinking and calls."""
    message = reference_message(example)
    if message is None:
        return ""
    if not (message.get("reasoning_content") or message.get("tool_calls")):
        return message["content"]
    try:
        turns = chat.checked([*prompt_and_reference(example)[0], message], example.tools)
        return chat.turn(turns, example.tools).reply
    except RowError:  # Encoding its prompt reports the row, if the fault lies there.
        return message["content"]
