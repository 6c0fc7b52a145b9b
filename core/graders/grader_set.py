"""A job's graders together: scores by grader, and their weighted sum."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any, Self

from core.errors import explain
from core.graders import json_text, numeric, text
from core.graders.answer import Answer, GraderFault, as_score
from core.graders.concurrent import heartbeat, run_concurrently
from core.graders.failures import GradingError
from core.graders.judge.endpoint import EndpointJudge
from core.graders.judge.prompts import asking_about
from core.graders.judge.scorer import AskJudge, JudgeScorer
from core.graders.maths import MathScorer
from core.graders.plugin_scorer import PluginScorer
from core.graders.plugins import find_plugin
from core.graders.process import GraderProcess
from core.graders.rows import NotInAnswer, pattern_of, quoted_end, reference_of, sides_of
from core.protocol.tasks import Access, Note, Reporter
from core.spec.formula import FormulaError, work_out
from core.spec.graders import (
    ClientGrader,
    FormulaGrader,
    Grader,
    JsonGrader,
    MathGrader,
    NumericGrader,
    PythonGrader,
    RegexGrader,
    RewardModelGrader,
    with_unique_labels,
)
from core.spec.judge import JudgeGrader

ScoreWithModel = Callable[[RewardModelGrader, list[Answer]], list[float]]
ScoreOnClient = Callable[[ClientGrader, list[Answer]], list[Any]]
LoadJudge = Callable[[JudgeGrader], AskJudge]  # for a judge that runs on this box

_ONLY_IN_A_JOB = (
    "It runs on your own machine, and only a job can call it there. Call your function with a "
    "tunery.Answer instead."
)
_IN_THIS_PROCESS: dict[str, Callable[[Any, Answer], float]] = {
    "exact": text.exact,
    "contains": text.contains,
    "numeric": numeric.numeric,
    "json": json_text.valid_json,
    "similarity": text.similarity,
    "length": text.length,
    "think_format": text.think_format,
}
_READS_FROM_THE_ROW: dict[str, Callable[[Any, Answer], object]] = {
    **dict.fromkeys(
        ["exact", "contains", "similarity"], functools.partial(sides_of, row_only=True)
    ),
    "judge": lambda grader, row: asking_about(grader, [row], ""),
    "regex": pattern_of,
    "numeric": numeric.wanted_number,
}


@dataclass(frozen=True)
class Grades:
    rewards: list[float]  # for each completion, the weighted sum of its scores
    scores: dict[str, list[float]]  # by label, before the weights


class GraderSet:
    """Scores completions with a list of graders. Its child processes end when it is closed or
    dropped, or when this process ends.

    `param` is the graders' field in the request, for errors. A running job passes `report`. A
    reference that only an earlier release's plan accepted then gives a warning, and does not stop
    the job. Graders that wait on something run at the same time as each other.
    """

    def __init__(
        self,
        graders: list[Grader],
        access: Access,
        score_with_model: ScoreWithModel,
        param: str = "algorithm.graders",
        report: Reporter | None = None,
        score_on_client: ScoreOnClient | None = None,
        load_judge: LoadJudge | None = None,
    ) -> None:
        self._report, self._has_reported = report, False
        self._graders = with_unique_labels(graders)
        self._score_with_model, self._param = score_with_model, param
        self._access, self._score_on_client, self._load_judge = access, score_on_client, load_judge
        self.labels = [grader.label for grader in self._graders]
        self._scorers: dict[int, Callable[[Answer], float]] = {}
        self._batch_scorers: dict[int, Callable[[list[Answer]], list[Any]]] = {}
        self._judges: dict[int, JudgeScorer] = {}
        with ExitStack() as processes:
            for index, grader in enumerate(self._graders):
                with self._blame(index, "cannot be used", code="invalid_grader"):
                    self._start(index, grader, processes)
            self._processes = processes.pop_all()

    def _start(self, index: int, grader: Grader, processes: ExitStack) -> None:
        """Makes one grader ready to score. Reward models and formulas need nothing."""
        if isinstance(grader, PythonGrader):
            source = find_plugin(grader.plugin, self._access.grader_roots)
            plugin = processes.enter_context(closing(PluginScorer(grader, source, self._report)))
            self._scorers[index], self._batch_scorers[index] = plugin, plugin.scores
        elif isinstance(grader, ClientGrader):
            if self._score_on_client is None:
                raise GraderFault(_ONLY_IN_A_JOB)
            self._batch_scorers[index] = functools.partial(self._score_on_client, grader)
        elif isinstance(grader, JudgeGrader) and grader.endpoint:
            endpoint = processes.enter_context(closing(EndpointJudge(grader, self._access)))
            self._judges[index] = JudgeScorer(grader, endpoint, self._report)
        elif isinstance(grader, JudgeGrader):
            assert self._load_judge
            self._judges[index] = JudgeScorer(grader, self._load_judge(grader), self._report)
        elif process := _start_process(grader):
            processes.callback(process.close)
            self._scorers[index] = (
                MathScorer(grader, process) if isinstance(grader, MathGrader) else process.call
            )
        elif not isinstance(grader, RewardModelGrader | FormulaGrader):
            self._scorers[index] = functools.partial(_IN_THIS_PROCESS[grader.type], grader)

    @property
    def ranks_groups(self) -> bool:
        """Whether a grader must be given each prompt's completions together."""
        return any(isinstance(each, JudgeGrader) and each.mode == "rank" for each in self._graders)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._processes.close()

    def check_row(self, answer: Answer) -> None:
        """Raises RowError if the row lacks what a grader needs. The completion is not read."""
        for index, grader in enumerate(self._graders):
            try:
                if isinstance(scorer := self._scorers.get(index), MathScorer):
                    scorer.reference(answer)
                elif read := _READS_FROM_THE_ROW.get(grader.type):
                    read(grader, answer)
            except GraderFault as fault:
                # Not at the top: it brings transformers, which would slow each grader's start.
                from core.data.template import RowError

                raise RowError(f"The grader '{grader.label}' cannot use it. {fault}") from None

    def restated_reference(self, index: int, row: Answer) -> str | None:
        """Returns the value that a `numeric` or `math` grader wants, written another way."""
        grader, scorer = self._graders[index], self._scorers.get(index)
        if isinstance(scorer, MathScorer):
            return scorer.reference(row)[1]
        if isinstance(grader, NumericGrader):
            return numeric.wanted_number(grader, row).restated()
        return None

    def score(self, index: int, answer: Answer) -> float:
        """Returns one grader's score. It must not be a reward model, a client or a formula."""
        with self._blame(index, _failed_on([answer])):
            if index in self._judges:
                return self._judges[index].scores([answer])[0]
            return as_score(self._score(index, answer))

    def grade(
        self, answers: list[Answer], group_size: int = 1, *, asks_judges: bool = True
    ) -> Grades:
        """Scores the completions, of which each `group_size` in a row answer one prompt.

        Without `asks_judges`, as in a plan, a judge costs nothing and gives 1.
        """
        judges = [*self._judges] if asks_judges else []
        on_device = [index for index in judges if getattr(self._graders[index], "model", None)]
        waiting = sorted({*self._batch_scorers, *judges} - {*on_device}) if answers else []
        score_all = functools.partial(self._batch_scores, answers, group_size)
        with heartbeat(self._report if waiting else None):
            given = run_concurrently(score_all, waiting, concurrency=len(waiting))
        waited = {index: [1.0] * len(answers) for index in self._judges}
        waited |= dict(zip(waiting, given, strict=True))
        waited |= {index: score_all(index) for index in on_device if answers}
        scores: dict[str, list[float]] = {}
        for index, label in enumerate(self.labels):
            scores[label] = self._scores(index, answers, scores, waited.get(index))
        rewards = [0.0] * len(answers)
        for index, grader in enumerate(self._graders):
            for row, score in enumerate(scores[grader.label]):
                rewards[row] += grader.weight * score
                if not math.isfinite(rewards[row]):
                    with self._blame(index, _failed_on([answers[row]])):
                        raise GraderFault(f"Its score of {score:g} overflows. Scale it down.")
        return Grades(rewards, scores)

    def _batch_scores(self, answers: list[Answer], group_size: int, index: int) -> list[Any]:
        with self._blame(index, _failed_on(answers)):
            if index in self._judges:
                return self._judges[index].scores(answers, group_size)
            return self._batch_scorers[index](answers)

    def _scores(
        self,
        index: int,
        answers: list[Answer],
        earlier: dict[str, list[float]],
        given: list[Any] | None,
    ) -> list[float]:
        grader = self._graders[index]
        if isinstance(grader, RewardModelGrader) and answers:
            with self._blame(index, _failed_on(answers)):
                given = list(self._score_with_model(grader, answers))
                if len(given) != len(answers):
                    raise GraderFault(f"It gave {len(given)} scores for {len(answers)} answers.")
        scores = []
        for row, answer in enumerate(answers):
            with self._blame(index, _failed_on([answer])):
                if isinstance(grader, FormulaGrader):
                    scores.append(_by_formula(grader, {k: v[row] for k, v in earlier.items()}))
                else:
                    scores.append(as_score(given[row] if given else self._score(index, answer)))
        return scores

    def _score(self, index: int, answer: Answer) -> float:
        try:
            return self._scorers[index](answer)
        except NotInAnswer:
            return 0.0
        except numeric.LooseReference:
            grader = self._graders[index]
            if self._report is None or not isinstance(grader, NumericGrader):
                raise
            if not self._has_reported:
                self._report(_loose_reference_note(grader, answer))
                self._has_reported = True
            return numeric.score_loosely(grader, answer)

    @contextmanager
    def _blame(self, index: int, what: str, code: str = "grader_failed") -> Iterator[None]:
        try:
            yield
        except Exception as error:
            known = explain(error)
            if not isinstance(error, GraderFault) and known.code != "internal_error":
                raise  # a lack of memory, or a model that cannot load, has its own code and fix
            cause = error if isinstance(error, GraderFault) else f"It raised {known.message}."
            if isinstance(error, GraderFault) and error.answers:
                what = _failed_on(error.answers)
            raise GradingError(
                f"The grader '{self.labels[index]}' {what}. {cause}",
                code=code,
                param=f"{self._param}.{index}",
            ) from error


def _loose_reference_note(grader: NumericGrader, answer: Answer) -> Note:
    where = f" on line {answer.line}" if answer.line else ""
    message = (
        f"Some references of the grader '{grader.label}' are no plain numbers, such as "
        f"{quoted_end(reference_of(grader, answer))}{where}. An earlier release planned this job "
        "with them, so it goes on. Such a reference counts if it holds just one number, which "
        "stands alone. Otherwise every answer to its row scores 0. For a new job, write each "
        "reference as one number."
    )
    return Note(type="loose_reference", level="warn", message=message)


def _by_formula(grader: FormulaGrader, scores: dict[str, float]) -> float:
    try:
        return work_out(grader.formula, scores)
    except FormulaError as error:
        raise GraderFault(str(error)) from None


def _start_process(grader: Grader) -> GraderProcess | None:
    if isinstance(grader, RegexGrader | MathGrader):
        return GraderProcess(grader)
    if isinstance(grader, JsonGrader) and grader.json_schema:
        return GraderProcess(grader)
    return None


def _failed_on(answers: list[Answer]) -> str:
    places = sorted({(each.source_name or "", each.line) for each in answers if each.line})
    lines = [f"{line} of {source}" if source else str(line) for source, line in places]
    if len(lines) > 1:
        return f"failed on lines {', '.join(lines[:10])}{' and more' * (len(lines) > 10)}"
    return f"failed on line {lines[0]}" if lines else "failed"
