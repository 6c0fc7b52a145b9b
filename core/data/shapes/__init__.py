"""From rows of any shape to canonical examples."""

from collections.abc import Callable, Iterable, Iterator

from core.data.example import BadRow, Example, Message, Row
from core.spec.data import DataSpec


def to_examples(
    rows: Iterable[Row | BadRow], data: DataSpec, note: Callable[[str], None]
) -> Iterator[Example | BadRow]:
    for row in rows:
        yield row if isinstance(row, BadRow) else _example(row)


def _example(row: Row) -> Example | BadRow:
    fields = row.fields
    if "messages" in fields:
        return Example(row.line, "messages", messages=fields["messages"])
    for prompt, completion in (("prompt", "completion"), ("question", "answer")):
        if prompt in fields and completion in fields:
            turns: list[Message] = [
                {"role": "user", "content": fields[prompt]},
                {"role": "assistant", "content": fields[completion]},
            ]
            return Example(row.line, "prompt_completion", messages=turns)
    if "text" in fields:
        return Example(row.line, "text", text=fields["text"])
    return BadRow(row.line, "The row has no messages, prompt and completion, or text.")
