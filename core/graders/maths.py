"""The `math` grader: whether a completion's final expression equals the reference."""

import functools
import logging

from core.graders.answer import Answer, GraderFault
from core.graders.expression_text import final_expression, reference_expression
from core.graders.number_text import whole_number
from core.graders.process import GraderProcess, OutOfTime
from core.graders.rows import graded_text, quoted_end, reference_of
from core.spec.graders import MathGrader

log = logging.getLogger(__name__)


class MathScorer:
    """Finds the two expressions, and has the grader's own process compare them."""

    def __init__(self, grader: MathGrader, process: GraderProcess) -> None:
        self._grader, self._process = grader, process
        self._restated = functools.lru_cache(maxsize=4096)(self._restate)

    def __call__(self, answer: Answer) -> float:
        wanted, _ = self.reference(answer)
        text = graded_text(self._grader, answer)
        given = final_expression(text, require_marker=self._grader.require_marker)
        if not given:
            return 0.0
        number = whole_number(wanted)
        if given == wanted or (number and number == whole_number(given)):
            return 1.0
        try:
            return float(self._process.call(("are_equal", wanted, given)))
        except OutOfTime:  # the model wrote it, as in 9^{9^{9^9}}, so the job must go on
            log.warning(
                "The grader '%s' scores 0 on line %s: it could not compare %r within %g s.",
                *(self._grader.label, answer.line, given, self._grader.timeout_seconds),
            )
            return 0.0

    def reference(self, answer: Answer) -> tuple[str, str]:
        """Returns the row's reference expression, and an equal one written differently.

        Raises GraderFault if the reference cannot be parsed.
        """
        reference = reference_of(self._grader, answer)
        wanted = reference_expression(reference)
        other_form = self._restated(wanted) if wanted else None
        if other_form is None:
            raise GraderFault(
                f"The reference is no expression that can be parsed: {quoted_end(reference)}. "
                "Write it in LaTeX, alone or in \\boxed{}. For words use the `exact` grader. To "
                'compare with a column, set "reference": "{column}".'
            )
        return wanted, other_form

    def _restate(self, latex: str) -> str | None:
        if number := whole_number(latex):
            return number.restated()
        try:
            other_form: str | None = self._process.call(("restated", latex))
        except OutOfTime:
            raise GraderFault(
                f"The reference takes over {self._grader.timeout_seconds:g} s to parse: "
                f"{quoted_end(latex)}. Simplify it, or raise the grader's `timeout_seconds`."
            ) from None
        return other_form
