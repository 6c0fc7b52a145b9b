"""From rows of any shape to canonical examples."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from core.data.example import BadRow, Example, Message, Origin, Row
from core.data.shapes import prompts, replies
from core.data.shapes.cells import Binder, Cells
from core.data.shapes.detect import RowLayout, detect
from core.data.shapes.faults import RowError
from core.data.shapes.leftovers import Leftovers
from core.data.shapes.names import fold
from core.data.shapes.sample import Sample
from core.data.shapes.suggest import suggest_columns
from core.data.shapes.tools import drop_padded_arguments
from core.data.shapes.turns import is_conversation, is_turn
from core.data.shapes.values import as_text
from core.fixes import propose
from core.spec.data import DataSpec

# The shape is decided once. Row by row, a row that lost its reply would pass as a prompt.
SAMPLE_ROWS = 100


def to_examples(
    rows: Iterable[Row | BadRow],
    data: DataSpec,
    note: Callable[[str], None],
    *,
    takes_pairs: bool = True,
    suggest: Callable[[dict[str, str]], None] = lambda _: None,
) -> Iterator[Example | BadRow]:
    """Yields one example or bad row for each row, in order.

    Without `takes_pairs`, a rejected reply beside a row's own does not make the row a pair.
    `suggest` gets a mapping if the rows are read as documents but look like prompts and answers.
    """
    remaining = iter(rows)
    for first in remaining:
        if isinstance(first, Row) and first.fields:
            break
        yield first if isinstance(first, BadRow) else BadRow(first.line, "The row is empty.")
    else:
        return
    head = [first, *islice(remaining, SAMPLE_ROWS - 1)]
    sample = Sample([row for row in head if isinstance(row, Row)])
    layout = detect(sample, data, takes_pairs)
    for sentence in _readings(layout, sample, data):
        note(sentence)
    if mapping := suggest_columns(layout, sample, data):
        suggest(mapping)
    binder = Binder(layout, is_mapped=data.columns is not None)
    leftovers = Leftovers(layout, data, mapping)
    for row in chain(head, remaining):
        if isinstance(row, BadRow):
            yield row
            continue
        try:
            yield _example(row.line, binder.bind(row), data, leftovers)
        except RowError as error:
            yield BadRow(row.line, str(error))


def _example(line: int, cells: Cells, data: DataSpec, leftovers: Leftovers) -> Example:
    shape = cells.layout.shape
    if shape == "text":
        text = as_text(cells.require("text"), cells.title("text"))
        unused = list(leftovers.of_row(cells, []))
        return Example(line, shape, text=text, columns=cells.fields, unused=unused)
    request, tools = prompts.request(cells)
    messages, sides = _messages_and_replies(cells, request)
    messages = prompts.with_context(messages, cells, data.system_prompt)
    turns = list(chain(messages, *sides))
    origins = [cells.ledger.origin(turn) for turn in turns]
    replies.add_reasoning(cells, turns[-1])
    if tools:
        drop_padded_arguments(turns, tools)
    if data.train_on == "last_turn" and not sides:
        _keep_earlier_replies_as_context(messages, origins)
    return Example(
        line,
        shape,
        messages=messages,
        tools=tools,
        replies=sides,
        label=replies.label(cells) if shape == "labelled" else None,
        columns=cells.fields,
        origins=origins,
        tool_paths=cells.ledger.tool_paths,
        unused=list(leftovers.of_row(cells, turns)),
    )


def _messages_and_replies(
    cells: Cells, messages: list[Message]
) -> tuple[list[Message], list[list[Message]]]:
    layout = cells.layout
    if layout.shape in ("preference", "ranking"):
        return replies.compared(cells, messages)
    reply = replies.completion(cells, messages) if "completion" in layout.columns else []
    if layout.shape != "labelled":
        return messages + reply, []
    if not reply:
        messages, reply = replies.split_last_reply(messages)
    return messages, [reply]


def _keep_earlier_replies_as_context(messages: list[Message], origins: list[Origin]) -> None:
    """Gives weight 0 to each of the assistant's turns but the last, and those of a completion."""
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    for index in answers[:-1]:
        if origins[index].role != "completion":
            messages[index]["weight"] = 0


def _readings(layout: RowLayout, sample: Sample, data: DataSpec) -> Iterator[str]:
    """Yields a warning for each choice of detection that the columns' names do not make plain."""
    columns = layout.columns
    guessed = {role for role in columns if not getattr(data.columns, role, None)}
    if "input" in guessed and layout.shape != "alpaca" and fold(columns["prompt"]) != "instruction":
        yield (
            f"'{columns['input']}' follows '{columns['prompt']}' in each prompt, after a "
            "blank line. Arrange them with data.prompt_template, or set "
            + propose("data.columns.input", "", '"input": "" in data.columns')
            + "."
        )
    if "label" in guessed and not sample.mostly(columns["label"], lambda v: isinstance(v, bool)):
        yield (
            f"'{columns['label']}' is read as marking good replies (true, yes, 1) and bad "
            "ones. If it means something else, set "
            + propose("data.columns.label", "", '"label": "" in data.columns')
            + "."
        )
    for role in ("completion", "chosen"):
        if role in columns and sample.mostly(columns[role], _is_data):
            yield f"'{columns[role]}' holds objects, which are trained as JSON text."
    for role in sorted(layout.encoded - {"messages", "history"}):
        yield f"'{columns[role]}' holds messages written as JSON, and is read as messages."


def _is_data(value: Any) -> bool:
    return isinstance(value, dict | list) and not is_turn(value) and not is_conversation(value)
