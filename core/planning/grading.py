"""Tries a job's graders on its real rows while the job is planned."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from transformers import PreTrainedTokenizerBase

from core.data.tokens import tokenize
from core.graders import Answer, GraderSet
from core.graders.client import trial_call
from core.planning.grader_review import STOCK_ANSWER, GraderReview, trial_answers
from core.protocol.calls import TrialCall, add_trial_calls
from core.protocol.tasks import PlanTask
from core.spec.data_summary import GraderPreview
from core.spec.formula import names_in
from core.spec.graders import (
    ClientGrader,
    ComparingGrader,
    FormulaGrader,
    Grader,
    RewardModelGrader,
)
from core.spec.job import JobSpec
from core.spec.judge import JudgeGrader


class GraderTrials:
    """Checks every row against the graders, and keeps the first few to grade."""

    def __init__(
        self, graders: list[Grader], task: PlanTask, param: str = "algorithm.graders"
    ) -> None:
        self._graders, self._output, self._param = graders, task.output, param
        self.grader_set = GraderSet(
            graders,
            task.access,
            lambda _, answers: [0.0] * len(answers),
            param,
            score_on_client=lambda _, answers: [1.0] * len(answers),
            load_judge=lambda _: lambda _: [],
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
        """Notes the graders that cannot score, or cannot tell right from wrong.

        Those on the user's machine are out of reach, so it writes the calls that will try them.
        """

        def count_tokens(text: str) -> int:
            return len(tokenize(tokenizer, [text])[0])

        for warning in self._review.warnings(spec, count_tokens):
            note(warning)
        for index, grader in enumerate(self._graders):
            if isinstance(grader, JudgeGrader) and grader.endpoint and self._kept:
                # One request shows that the endpoint, its key and the verdict's form all work.
                self.grader_set.score(index, next(trial_answers(self._kept)))
            if (
                isinstance(grader, JudgeGrader)
                and grader.mode == "rank"
                and not self._has_groups(spec)
            ):
                note(f"The judge '{grader.label}' has no group to rank, so it scores each alone.")
            if isinstance(grader, ClientGrader) and self._kept:
                add_trial_calls(self._output, self._trial_calls(grader, count_tokens))

    def _has_groups(self, spec: JobSpec) -> bool:
        group_size = spec.sampling.group_size if spec.sampling and spec.trains else 1
        return self._param == "algorithm.graders" and group_size > 1

    def _trial_calls(
        self, grader: ClientGrader, count_tokens: Callable[[str], int]
    ) -> list[TrialCall]:
        return [
            trial_call(
                grader,
                replace(answer, tokens=count_tokens(answer.completion)),
                is_made_up=answer.completion != (answer.reference or STOCK_ANSWER),
            )
            for answer in trial_answers(self._kept)
        ]

    def preview(
        self, count_tokens: Callable[[str], int], note: Callable[[str], None]
    ) -> list[GraderPreview]:
        """Grades the first rows' own completions, for the plan to show."""
        texts = [STOCK_ANSWER if row.reference is None else row.reference for row in self._kept]
        answers = [
            replace(row, completion=text, tokens=count_tokens(text), opened_thinking=False)
            for row, text in zip(self._kept, texts, strict=True)
        ]
        scores = self.grader_set.grade(answers, asks_judges=False).scores
        has_replies = all(row.reference is not None for row in self._kept)
        for grader in self._graders:
            needs = names_in(grader.formula) if isinstance(grader, FormulaGrader) else set()
            is_stand_in = isinstance(grader, RewardModelGrader | ClientGrader | JudgeGrader)
            if is_stand_in or not needs <= scores.keys():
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
