"""The `numeric` grader: whether a completion's final number equals the reference."""

from fractions import Fraction

from core.graders.answer import Answer, GraderFault
from core.graders.number_text import Number, final_number, lone_number, reference_number
from core.graders.rows import graded_text, quoted_end, reference_of
from core.spec.graders import NumericGrader


class LooseReference(GraderFault):
    """The reference is not a plain number. Only jobs planned by an earlier release have such."""


def numeric(grader: NumericGrader, answer: Answer) -> float:
    return _score(grader, answer, wanted_number(grader, answer))


def score_loosely(grader: NumericGrader, answer: Answer) -> float:
    """Scores against the one number in a reference such as "18 apples", and 0 if there is doubt."""
    wanted = lone_number(reference_of(grader, answer))
    return _score(grader, answer, wanted) if wanted else 0.0


def _score(grader: NumericGrader, answer: Answer, wanted: Number) -> float:
    given = final_number(graded_text(grader, answer), require_marker=grader.require_marker)
    if given is None:
        return 0.0
    pairs = [(given.value, wanted.value)]
    if given.is_percent != wanted.is_percent:  # "50%" matches both 50 and 0.5
        pairs.append((given.value * (Fraction(1, 100) if given.is_percent else 100), wanted.value))
    absolute, relative = Fraction(str(grader.tolerance)), Fraction(str(grader.relative_tolerance))
    return float(any(abs(a - b) <= max(absolute, relative * abs(b)) for a, b in pairs))


def wanted_number(grader: NumericGrader, answer: Answer) -> Number:
    reference = reference_of(grader, answer)
    if number := reference_number(reference):
        return number
    raise LooseReference(
        f"The reference is no plain number: {quoted_end(reference)}. It must be one number, or "
        "end in one after '#### ' or in \\boxed{}. For expressions, tuples and intervals use the "
        "`math` grader, and for text such as a time use `exact`. To compare with a column, set "
        '"reference": "{column}".'
    )
