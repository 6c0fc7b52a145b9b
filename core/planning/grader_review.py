"""Warnings about graders that cannot score, always score the same, or reward a wrong answer.

A reference always matches its own text, so graders are tried on answers that a model would write.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import permutations

from core.errors import TuneryError
from core.graders import Answer, GraderSet
from core.graders.markers import last_marked
from core.graders.number_text import whole_number
from core.graders.rows import quoted_end, reference_of
from core.spec.formula import FormulaError, names_in, work_out
from core.spec.grader_inputs import template_names
from core.spec.graders import (
    ComparingGrader,
    ContainsGrader,
    ExactGrader,
    FormulaGrader,
    Grader,
    LengthGrader,
    NumericGrader,
    PythonGrader,
    ReadingGrader,
    RegexGrader,
    TextGrader,
    ThinkFormatGrader,
)
from core.spec.job import JobSpec

TRIED_ROWS = 5
STOCK_ANSWER = "I do not know."
LONG_REFERENCE = 300  # characters, beyond which a model is unlikely to repeat a text exactly
ENOUGH_ROWS = 10  # to say that every row has the same reference
_THOUGHT_MARKERS = ("think>", "THINK]", "<|channel")

_NOT_RESTATED = (
    "gives 0 to the reference written another way, so only answers spelt like it are sure to "
    "score. Check that it is one expression in plain LaTeX."
)
_WORKED_SOLUTION = (
    "needs the whole of a long reference letter for letter, so a right answer in other words scores"
    " 0. Use `numeric`, `math` or `similarity`, or set `reference` to a column of short answers."
)
_SPELT_NUMBER = "gives 0 to the same number written another way. Use `numeric`."
_TOO_SHORT = (
    "also finds the reference inside wrong answers, as 18 in 180 or 'no' in 'know'. Use `numeric`, "
    "`exact` or `regex`."
)


@dataclass
class _Affected:
    """The rows that have one problem."""

    rows: int = 0
    first: str = ""


class GraderReview:
    """Sees every row that the graders can use, and keeps the first few to try answers on."""

    def __init__(self, graders: list[Grader], grader_set: GraderSet) -> None:
        self.first_rows: list[Answer] = []
        self._graders, self._grader_set, self._rows = graders, grader_set, 0
        self._affected: dict[tuple[int, str], _Affected] = defaultdict(_Affected)
        self._references: dict[int, set[str]] = defaultdict(set)  # up to two for each grader
        self._problem_of: dict[tuple[int, str], str | None] = {}

    def add(self, row: Answer) -> None:
        """Checks one row's reference against each grader."""
        self._rows += 1
        if len(self.first_rows) < TRIED_ROWS:
            self.first_rows.append(row)
        for index, grader in enumerate(self._graders):
            if not _compares_with_the_row(grader):
                continue
            assert isinstance(grader, ComparingGrader)
            reference = reference_of(grader, row)
            if len(self._references[index]) < 2:
                self._references[index].add(reference)
            if problem := self._reference_problem(index, row, reference):
                affected = self._affected[index, problem]
                affected.rows += 1
                affected.first = affected.first or f"line {row.line}: {quoted_end(reference)}"

    def warnings(self, spec: JobSpec, count_tokens: Callable[[str], int]) -> Iterator[str]:
        """Yields the warnings, once every row has been added."""
        for (index, problem), affected in self._affected.items():
            yield (
                f"On {affected.rows} of {self._rows} rows (first at {affected.first}), the grader "
                f"'{self._graders[index].label}' {problem}"
            )
        for index, grader in enumerate(self._graders):
            found = (
                _setting_problem(grader, spec)
                or self._constant_reference(index)
                or self._constant_score(index, count_tokens)
            )
            if found:
                yield f"The grader '{grader.label}' {found}"
        if self._graders and not any(grader.weight for grader in self._graders):
            yield "Every grader has a weight of 0, so every reward is 0. Give one a weight."

    def _reference_problem(self, index: int, row: Answer, reference: str) -> str | None:
        grader = self._graders[index]
        if isinstance(grader, ExactGrader | ContainsGrader):
            return _text_problem(grader, reference)
        restated = self._grader_set.restated_reference(index, row)
        if restated is None:
            return None
        if (index, restated) not in self._problem_of:  # many rows want the same value
            is_right = self._grader_set.score(
                index, _answered(row, rf"So it is $\boxed{{{restated}}}$.")
            )
            self._problem_of[index, restated] = None if is_right else _NOT_RESTATED
        return self._problem_of[index, restated]

    def _constant_reference(self, index: int) -> str | None:
        grader, references = self._graders[index], self._references[index]
        if not isinstance(grader, ComparingGrader) or len(references) != 1:
            return None
        if grader.reference is not None and not template_names(grader):
            if grader.reference not in self.first_rows[0].columns:
                return None
            return (
                f"compares with the word '{grader.reference}' itself. For the column of that name, "
                f'write "reference": "{{{grader.reference}}}".'
            )
        if self._rows < ENOUGH_ROWS:
            return None
        return (
            f"has the same reference in all {self._rows} rows, {quoted_end(min(references))}, so "
            "one answer always scores. Check which column it compares with."
        )

    def _constant_score(self, index: int, count_tokens: Callable[[str], int]) -> str | None:
        grader = self._graders[index]
        if isinstance(grader, NumericGrader):
            return self._wide_tolerance(index)
        if not isinstance(grader, RegexGrader | PythonGrader) or not self.first_rows:
            return None
        scores, tried = set(), 0
        for tried, answer in enumerate(trial_answers(self.first_rows), 1):  # noqa: B007
            try:
                sized = replace(answer, tokens=count_tokens(answer.completion))
                scores.add(self._grader_set.score(index, sized))
            except TuneryError as error:
                return (
                    f"fails on the answer {quoted_end(answer.completion)}, and would fail the job "
                    f"if the model wrote one like it. {error.message}"
                )
            if len(scores) > 1:
                return None
        if scores == {0} and isinstance(grader, RegexGrader):  # a format that is yet to be learnt
            return None
        return (
            f"gave {scores.pop():g} to all of {tried} trial answers: the rows' own, wrong ones and "
            "an empty one. A score that never varies teaches nothing. Check it with "
            "POST /v1/graders/try."
        )

    def _wide_tolerance(self, index: int) -> str | None:
        rows = {self._grader_set.restated_reference(index, row): row for row in self.first_rows}
        wrong = [
            _answered(rows[own], rf"\boxed{{{other}}}") for own, other in permutations(rows, 2)
        ]
        if len(rows) < 3 or not all(self._grader_set.score(index, answer) for answer in wrong):
            return None
        return (
            "gives 1 to each of the first rows for the other rows' answers. Lower its `tolerance` "
            "or `relative_tolerance`."
        )


def _compares_with_the_row(grader: Grader) -> bool:
    """Returns whether the grader compares the whole answer with a text that the row decides."""
    if isinstance(grader, TextGrader):
        names_a_part = any(name.startswith("@") for name in template_names(grader))
        return grader.input is None and not names_a_part
    return isinstance(grader, ComparingGrader)


def _answered(row: Answer, completion: str) -> Answer:
    return replace(row, completion=completion, opened_thinking=False)


def trial_answers(rows: list[Answer]) -> Iterator[Answer]:
    """Yields each row's own completion, and wrong ones such as a model might write."""
    for row, other in zip(rows, [*rows[1:], rows[0]], strict=True):
        yield _answered(row, row.reference or STOCK_ANSWER)
        yield _answered(row, other.reference or row.messages[-1]["content"])
    reply = rows[0].reference or "1"
    for completion in (STOCK_ANSWER, f"<think>Let me see.</think>\n<answer>{reply}</answer>", ""):
        yield _answered(rows[0], completion)


def _text_problem(grader: ExactGrader | ContainsGrader, reference: str) -> str | None:
    if grader.reference is not None and not template_names(grader):
        return None  # the spec gives the text itself, so it is meant letter for letter
    if len(reference) > LONG_REFERENCE or ("\n" in reference and last_marked(reference)):
        return _WORKED_SOLUTION
    number = whole_number(reference)
    if isinstance(grader, ContainsGrader):
        is_inside = (len(reference) == 1 and reference.isascii()) or reference in STOCK_ANSWER
        return _TOO_SHORT if number or is_inside else None
    is_oddly_spelt = number and any(odd in f"{reference} " for odd in (".0 ", ",", "\\", "$", "- "))
    return _SPELT_NUMBER if is_oddly_spelt else None


def _setting_problem(grader: Grader, spec: JobSpec) -> str | None:
    """Returns what the spec alone shows to be wrong with the grader."""
    sought = getattr(grader, "pattern", None) or getattr(grader, "reference", None) or ""
    seeks_thinking = any(marker in sought.replace("\\", "") for marker in _THOUGHT_MARKERS)
    if isinstance(grader, ReadingGrader) and not grader.include_thinking and seeks_thinking:
        return (
            "looks for a think tag, but sees only the text after the thinking, so it can never "
            'find one. Set "include_thinking": true in it to grade the whole completion.'
        )
    if "\b" in sought or "\f" in sought:
        return (
            r"looks for a control character, which is what JSON makes of \b and \f. Write each "
            "backslash twice."
        )
    is_thinking_off = spec.chat_template_args.get("enable_thinking") is False
    if isinstance(grader, ThinkFormatGrader) and is_thinking_off:
        return "needs a think block, but chat_template_args turns thinking off. Remove one of them."
    if (
        isinstance(grader, LengthGrader)
        and grader.unit == "tokens"
        and (grader.min or 0) - max(grader.margin, 1) >= spec.max_new_tokens > 0
    ):
        return (
            f"always gives 0: its `min` is beyond max_new_tokens ({spec.max_new_tokens}). "
            "Lower the one or raise the other."
        )
    if isinstance(grader, FormulaGrader) and _is_constant(grader.formula):
        return "gives the same score whatever the other graders give. Check its formula."
    return None


def _is_constant(formula: str) -> bool:
    draws, values = random.Random(0), set()
    for _ in range(200):
        scores = {
            name: draws.choice([0.0, 1.0, draws.random(), draws.uniform(-100, 100)])
            for name in sorted(names_in(formula))
        }
        try:
            values.add(round(work_out(formula, scores), 9))
        except FormulaError:
            continue
    return len(values) == 1
