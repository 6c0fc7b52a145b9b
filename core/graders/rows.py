"""What graders read from the row and from the completion, and how their templates are filled in."""

import json
from collections.abc import Callable
from typing import Any

from core.errors import did_you_mean
from core.graders.answer import Answer, GraderFault, without_thinking
from core.spec.grader_texts import ANSWER_PARTS, fill_pattern, fill_reference, split_path
from core.spec.graders import ComparingGrader, ExactGrader, ReadingGrader, RegexGrader, TextGrader

MAX_ROW_CHARACTERS = 100_000


class NotInAnswer(Exception):
    """The completion lacks a part that a template names. That is the model's fault: it scores 0."""


def graded_text(grader: ReadingGrader, answer: Answer) -> str:
    """Returns the completion's text, with its reasoning only if the grader asks for that."""
    return answer.whole.strip() if grader.include_thinking else answer.text


def quoted_end(text: str) -> str:
    """Returns the end of a reference as an error shows it, with its backslashes as typed."""
    return "'" + "…" * (len(text) > 80) + " ".join(text[-80:].split()) + "'"


def reference_of(grader: ComparingGrader, answer: Answer) -> str:
    """Returns the text to compare with: the grader's `reference`, or the row's completion."""
    if grader.reference is None:  # a column called "reference" counts only where it is asked for
        return _within_limit(_reply(answer))
    return fill_reference(grader.reference, _reader(answer)).strip()


def pattern_of(grader: RegexGrader, answer: Answer) -> str:
    """Returns the grader's pattern with the row's values filled in."""
    return fill_pattern(grader.pattern, _reader(answer))


def sides_of(grader: TextGrader, answer: Answer, *, row_only: bool = False) -> tuple[str, str]:
    """Returns the text to grade and the reference.

    `row_only` is for checking a row that has no completion yet.
    """
    # Every completion contains the empty text, so an empty reference would reward anything. It is
    # allowed only for an exact match with one field of the completion.
    is_of_a_field = isinstance(grader, ExactGrader) and grader.input not in (None, "{@text}")
    read_row = _reader(answer, may_be_empty=is_of_a_field)
    graded = graded_text(grader, answer)

    def read(name: str) -> str:
        if name in answer.columns or split_path(name)[0] not in ANSWER_PARTS:
            return read_row(name)
        return "" if row_only else _part_of_answer(answer, graded, name)

    text = graded if grader.input is None else fill_reference(grader.input, read).strip()
    if grader.reference is None:
        return text, reference_of(grader, answer)
    return text, fill_reference(grader.reference, read).strip()


def filled(template: str, answer: Answer, graded: str) -> str:
    """Fills in a judge's text. A part that the completion lacks is left empty for it to notice."""
    read_row = _reader(answer)

    def read(name: str) -> str:
        if name in answer.columns or split_path(name)[0] not in ANSWER_PARTS:
            return read_row(name)
        try:
            return _part_of_answer(answer, graded, name)
        except NotInAnswer:
            return ""

    return fill_reference(template, read)


def _reader(answer: Answer, *, may_be_empty: bool = False) -> Callable[[str], str]:
    total = 0

    def read(name: str) -> str:
        nonlocal total
        is_reply = name == "reference" and name not in answer.columns
        text = _reply(answer) if is_reply else _column(answer, name, may_be_empty)
        total += len(_within_limit(text, total))
        return text

    return read


def _within_limit(text: str, before: int = 0) -> str:
    if before + len(text) > MAX_ROW_CHARACTERS:
        raise GraderFault(
            f"The row's text to compare with is over {MAX_ROW_CHARACTERS:,} characters. Shorten it."
        )
    return text


def _reply(answer: Answer) -> str:
    if reply := without_thinking(answer.reference or ""):
        return reply
    raise GraderFault(
        'The row has no reply to compare with. Give it one, or name a column, as in "reference": '
        f'"{{{next(iter(answer.columns), "column")}}}".{_known_columns(answer)}'
    )


def _column(answer: Answer, name: str, may_be_empty: bool) -> str:
    try:
        value = _at(answer.columns, [name] if name in answer.columns else split_path(name))
    except LookupError:
        fix = did_you_mean(name, answer.columns) or _known_columns(answer)
        if answer.reference:
            fix += " {reference} is the row's own reply."
        raise GraderFault(
            f"The row has no column '{name[:80]}'. Add it, or escape the braces if they are "
            f"text.{fix}"
        ) from None
    text = _as_text(value)
    if (value is None or not text.strip()) and not may_be_empty:
        raise GraderFault(f"The row's column '{name}' is empty. Fill it, or remove the row.")
    return text


def _part_of_answer(answer: Answer, graded: str, name: str) -> str:
    part, *path = split_path(name)
    try:
        if part == "@calls":
            return _as_text(_at(_calls(answer), path))
        return _as_text(_at(json.loads(graded) if part == "@json" else graded, path))
    except (LookupError, ValueError, RecursionError):
        raise NotInAnswer from None


def _calls(answer: Answer) -> list[dict[str, Any]]:
    """Returns the completion's tool calls as chat gives them, with JSON text as arguments."""
    return [
        {"type": "function", "function": {**call, "arguments": _as_text(call["arguments"])}}
        for call in answer.tool_calls
    ]


def _at(value: Any, path: list[Any]) -> Any:
    for step in path:
        if not isinstance(value, list if isinstance(step, int) else dict):
            raise LookupError(step)
        value = value[step]
    return value


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _known_columns(answer: Answer) -> str:
    return f" Its columns: {', '.join(answer.columns)[:300]}." if answer.columns else ""
