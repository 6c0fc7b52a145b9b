"""Tries a job's graders on its real rows while the job is planned."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from core.data.tokens import tokenize
from core.graders import Answer, GraderSet
from core.planning.grader_review import STOCK_ANSWER, GraderReview
from core.protocol.tasks import PlanTask
from core.spec.data_summary import GraderPreview
from core.spec.formula import names_in
from core.spec.graders import ComparingGrader, FormulaGrader, Grader, RewardModelGrader
from core.spec.job import JobSpec


class GraderTrials:
    """Checks every row against the graders, and keeps the first few to grade."""

    def __init__(
        self, graders: list[Grader], task: PlanTask, param: str = "algorithm.graders"
    ) -> None:
        self._graders = graders
        self.grader_set = GraderSet(
            graders, task.access, lambda _, answers: [0.0] * len(answers), param
        )
        self._review = GraderReview(graders, self.grader_set)
        self._kept = self._review.first_rows

    def check(self, about: dict[str, Any]) -> None:
        """Checks that one row holds what the graders read."""
        answer = Answer(**about)
        self.grader_set.check_row(answer)
        self._review.add(answer)

    def warn(
        self, spec: JobSpec, tokenizer: PreTrainedTokenizerBase, note: Callable[[str], None]
    ) -> None:
        """Notes the graders that cannot score, or cannot tell right from wrong."""
        for warning in self._review.warnings(
            spec, lambda text: len(tokenize(tokenizer, [text])[0])
        ):
            note(warning)

    def preview(
        self, count_tokens: Callable[[str], int], note: Callable[[str], None]
    ) -> list[GraderPreview]:
        """Grades the first rows' own completions, for the plan to show."""
        texts = [STOCK_ANSWER if row.reference is None else row.reference for row in self._kept]
        answers = [
            replace(row, completion=text, tokens=count_tokens(text), opened_thinking=False)
            for row, text in zip(self._kept, texts, strict=True)
        ]
        scores = self.grader_set.grade(answers).scores
        has_replies = all(row.reference is not None for row in self._kept)
        for grader in self._graders:
            needs = names_in(grader.formula) if isinstance(grader, FormulaGrader) else set()
            if isinstance(grader, RewardModelGrader) or not needs <= scores.keys():
                del scores[grader.label]
            elif (
                isinstance(grader, ComparingGrader)
                and has_replies
                and not any(scores[grader.label])
            ):
                note(f"The grader '{grader.label}' gives 0 to the first rows' own replies.")
        return [
            GraderPreview(
                line=answer.line or 0,
                answer=answer.completion[:2000],
                scores={label: values[row] for label, values in scores.items()},
            )
            for row, answer in enumerate(answers)
        ]
