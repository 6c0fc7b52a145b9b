"""What graders read from the row: its reply, its columns, and templates over them."""

import json
from collections.abc import Callable

from core.errors import did_you_mean
from core.evaluation.graders.answer import Answer, GraderFault, without_thinking
from core.spec.grader_texts import fill_pattern, fill_reference
from core.spec.graders import ComparingGrader, RegexGrader

MAX_ROW_CHARACTERS = 100_000


def reference_of(grader: ComparingGrader, answer: Answer) -> str:
    return fill_reference(grader.reference or "{reference}", _reader(answer, grader)).strip()


def pattern_of(grader: RegexGrader, answer: Answer) -> str:
    return fill_pattern(grader.pattern, _reader(answer, grader))


def _reader(answer: Answer, grader: ComparingGrader | RegexGrader) -> Callable[[str], str]:
    total = 0

    def read(name: str) -> str:
        nonlocal total
        # A column that happens to be called "reference" counts only where it is asked for.
        by_default = isinstance(grader, ComparingGrader) and grader.reference is None
        is_reply = by_default or (name == "reference" and name not in answer.columns)
        text = _reply(answer) if is_reply else _column(answer, name)
        total += len(text)
        if total > MAX_ROW_CHARACTERS:
            raise GraderFault(
                f"The row's text to compare with is over {MAX_ROW_CHARACTERS:,} characters. "
                "Shorten it."
            )
        return text

    return read


def _reply(answer: Answer) -> str:
    if reply := without_thinking(answer.reference or ""):
        return reply
    raise GraderFault(
        'The row has no reply to compare with. Give it one, or name a column, as in "reference": '
        f'"{{{next(iter(answer.columns), "column")}}}".{_known_columns(answer)}'
    )


def _column(answer: Answer, name: str) -> str:
    if name not in answer.columns:
        mend = did_you_mean(name, answer.columns) or _known_columns(answer)
        if answer.reference:
            mend += " {reference} is the row's own reply."
        raise GraderFault(
            f"The row has no column '{name[:80]}'. Add it, or escape the braces if they are "
            f"text.{mend}"
        )
    value = answer.columns[name]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    # Empty text is part of every answer, so it would reward anything.
    if value is None or not text.strip():
        raise GraderFault(f"The row's column '{name}' is empty. Fill it, or remove the row.")
    return text


def _known_columns(answer: Answer) -> str:
    return f" Its columns: {', '.join(answer.columns)[:300]}." if answer.columns else ""
