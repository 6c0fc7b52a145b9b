"""From rows of any shape to canonical examples."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from core.data import limits
from core.data.example import BadRow, Example, Message, Origin, PredictedRow, Row
from core.data.images.data_urls import data_url_characters, without_data_urls
from core.data.shapes import images, prompts, replies
from core.data.shapes.cells import Binder, Cells
from core.data.shapes.detect import RowLayout, detect
from core.data.shapes.faults import ParseError
from core.data.shapes.ledger import Ledger
from core.data.shapes.leftovers import Leftovers
from core.data.shapes.names import find, fold
from core.data.shapes.sample import ColumnSample
from core.data.shapes.suggest import suggest_columns
from core.data.shapes.tools import drop_padded_arguments
from core.data.shapes.turns import is_conversation, is_turn
from core.data.shapes.values import as_text, is_blank
from core.fixes import propose
from core.spec.data import DataSpec

# The shape is detected once for a source. If it were detected row by row, a row whose completion is
# missing would pass as a prompt.
SAMPLE_ROWS = 100
_SAMPLE_IMAGE_CHARACTERS = 32 * limits.MIB  # Fewer rows are sampled if their images are large.
# The roles of the columns that hold a row's own completions, and not its prompt.
REFERENCE_ROLES = ("completion", "reasoning", "chosen", "rejected", "ranked", "label")


def to_examples(
    rows: Iterable[Row | BadRow],
    data: DataSpec,
    note: Callable[[str], None],
    *,
    takes_pairs: bool = True,
    needs_completions: bool = True,
    takes_images: bool = True,
    suggest: Callable[[dict[str, str]], None] = lambda _: None,
) -> Iterator[Example | BadRow]:
    """Yields one example or bad row for each row, in order.

    Without `takes_pairs`, a rejected completion beside a row's own does not make the row a pair.
    Without `needs_completions`, a row whose completion is missing is read as a prompt. `suggest`
    gets a column mapping if the rows are read as documents but look like prompts and completions.
    Without `takes_images`, only a column that is plainly meant as images is read as such.
    """
    remaining = iter(rows)
    for first in remaining:
        if isinstance(first, Row) and first.fields:
            break
        yield first if isinstance(first, BadRow) else BadRow(first.line, "The row is empty.")
    else:
        return
    head = sample_rows(chain([first], remaining))
    sample = ColumnSample([row for row in head if isinstance(row, Row)])
    if isinstance(first, PredictedRow):
        data = _without_absent_references(data, sample)
    layout = detect(sample, data, takes_pairs, takes_images)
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
            cells = binder.bind(row)
            if isinstance(row, PredictedRow):
                own = _example_or_prompt(row.line, cells, data, leftovers, lambda _: None)
                yield _with_prediction(own, row)
            elif needs_completions:
                yield _example(row.line, cells, data, leftovers)
            else:
                yield _example_or_prompt(row.line, cells, data, leftovers, note)
        except ParseError as error:
            yield BadRow(row.line, str(error))


def sample_rows(rows: Iterator[Row | BadRow]) -> list[Row | BadRow]:
    """Takes the first rows of a source, from which its shape is detected."""
    head, characters = [], 0
    for row in islice(rows, SAMPLE_ROWS):
        head.append(row)
        characters += data_url_characters(row.fields) if isinstance(row, Row) else 0
        if characters > _SAMPLE_IMAGE_CHARACTERS:
            break
    return head


def _without_absent_references(data: DataSpec, sample: ColumnSample) -> DataSpec:
    """Returns `data` without the reference columns that the predictions lack.

    The mapping also serves the held-out file, which may have those columns.
    """
    if data.columns is None:
        return data
    named = {role: getattr(data.columns, role) for role in REFERENCE_ROLES}
    absent = {role: None for role, name in named.items() if name and not find(name, sample.columns)}
    return data.model_copy(update={"columns": data.columns.model_copy(update=absent)})


def _example_or_prompt(
    line: int, cells: Cells, data: DataSpec, leftovers: Leftovers, note: Callable[[str], None]
) -> Example:
    """Returns the row's example or, if its completion is missing or unusable, its prompt alone."""
    try:
        return _example(line, cells, data, leftovers)
    except ParseError as error:
        fault, layout = error, cells.layout
    columns = {role: name for role, name in layout.columns.items() if role not in REFERENCE_ROLES}
    keys = {role: key for role, key in cells.keys.items() if role not in REFERENCE_ROLES}
    has_prompt = layout.template or {"prompt", "messages", "images"} & set(columns)
    if columns == layout.columns or not has_prompt:
        raise fault
    layout = replace(
        layout, shape="messages" if "messages" in columns else "prompt", columns=columns
    )
    example = _example(
        line, replace(cells, layout=layout, keys=keys, ledger=Ledger()), data, leftovers
    )
    if not all(is_blank(cells.fields[key]) for role, key in cells.keys.items() if role not in keys):
        note("Some rows' own completions cannot be read, so those rows are compared with nothing.")
    return example


def _with_prediction(example: Example, row: PredictedRow) -> Example:
    """Returns the example's prompt with the model's completion, which alone is trained."""
    if example.text is not None:
        raise ParseError("The row is read as a document, with no prompt. Set data.columns.prompt.")
    has_own = not example.replies and example.messages[-1]["role"] == "assistant"
    prompt = example.messages[: -1 if has_own else None]
    for message in prompt:
        if message["role"] == "assistant":
            message["weight"] = 0
    origins = [*example.origins[: len(prompt)], Origin((row.completion_column,), "completion", {})]
    messages = [*prompt, row.completion]
    return replace(
        example, shape="predictions", messages=messages, replies=[], label=None, origins=origins
    )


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
    column = _image_column(cells)
    unused = list(leftovers.of_row(cells, turns))
    try:
        files = images.attach(turns, cells.ledger, column, cells.read_file)
    except images.NotSupplied as error:
        without = propose("data.columns.images", "", '"images": "" in data.columns')
        fix = " To train without the column, set " + without + "."
        raise ParseError(str(error) + fix if column else str(error)) from None
    return Example(
        line,
        shape,
        messages=messages,
        tools=tools,
        replies=sides,
        label=replies.label(cells) if shape == "labelled" else None,
        images=files,
        columns=without_data_urls(cells.fields) if files else cells.fields,
        origins=origins,
        tool_paths=cells.ledger.tool_paths,
        unused=unused,
    )


def _image_column(cells: Cells) -> str | None:
    """Returns the placeholders of the image column, or None if the rows have no such column."""
    if "images" not in cells.keys and "images" not in cells.layout.columns:
        return None
    try:
        return images.placeholders(cells.get("images"), cells.place("images"))
    except ParseError as error:
        raise ParseError(f"{cells.title('images')}: {error}") from None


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
    """Gives weight 0 to every assistant turn except the last and the completion column's."""
    answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    for index in answers[:-1]:
        if origins[index].role != "completion":
            messages[index]["weight"] = 0


def _readings(layout: RowLayout, sample: ColumnSample, data: DataSpec) -> Iterator[str]:
    """Yields a warning for each guess of detection that the columns' names do not make obvious."""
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
