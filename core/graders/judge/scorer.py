"""Scores completions with a judge, and asks again where its verdict cannot be read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from core.data.example import Message
from core.graders.answer import Answer, GraderFault
from core.graders.judge.prompts import asking_about, asking_again, judged_text
from core.graders.judge.verdicts import VerdictForm, verdict_form
from core.graders.rows import quoted_end
from core.protocol.grading import UNREADABLE_JUDGEMENT
from core.protocol.tasks import Note, Reporter
from core.spec.judge import JudgeGrader


@dataclass(frozen=True)
class JudgeRequest:
    messages: list[Message]
    tries: int = 0  # how often it has been asked before
    opening: str = ""  # the words with which the judgement should start, where that can be forced


class Judgement(NamedTuple):
    text: str
    finished: bool = True  # False if it was cut at `max_tokens`, so that a number may be cut too


AskJudge = Callable[[list[JudgeRequest]], list[Judgement]]


@dataclass
class _Case:
    """One request: a completion alone, or the distinct completions of a group."""

    answers: list[Answer]
    form: VerdictForm
    messages: list[Message]
    last: Judgement | None = None
    scores: list[float] | None = None


class JudgeScorer:
    """Scores with one `judge` grader. `ask` reaches its model or its endpoint."""

    def __init__(self, grader: JudgeGrader, ask: AskJudge, report: Reporter | None = None) -> None:
        self._grader, self._ask, self._report = grader, ask, report
        self._judged = self._unreadable = self._reported = 0

    def scores(self, answers: list[Answer], group_size: int = 1) -> list[float]:
        """Returns each completion's score. Each `group_size` in a row answer one prompt.

        Equal requests are made once, so equal completions of a prompt get equal scores.
        """
        size = group_size if self._grader.mode == "rank" else 1
        cases: dict[str, _Case] = {}
        places: list[tuple[_Case | None, int]] = []
        for start in range(0, len(answers), size):
            group = answers[start : start + size]
            texts = [judged_text(self._grader, answer) for answer in group]
            distinct = dict(zip(texts, group, strict=True))
            case = None  # A group of equal completions is a tie.
            if size == 1 or len(distinct) > 1:
                case = self._case([*distinct.values()])
                case = cases.setdefault(str(case.messages), case)
            places += [(case, [*distinct].index(text)) for text in texts]
        self._decide([*cases.values()])
        return [case.scores[at] if case and case.scores else 0.5 for case, at in places]

    def _case(self, answers: list[Answer]) -> _Case:
        form = verdict_form(self._grader, len(answers))
        return _Case(answers, form, asking_about(self._grader, answers, str(form)))

    def _decide(self, cases: list[_Case]) -> None:
        if not (undecided := cases):
            return
        for tries in range(self._grader.retries + 1):
            judgements = self._ask([self._request(case, tries) for case in undecided])
            for case, judgement in zip(undecided, judgements, strict=True):
                case.last = judgement
                case.scores = case.form.read(judgement.text) if judgement.finished else None
            if not (undecided := [case for case in undecided if case.scores is None]):
                break
        self._judged += len(cases)
        if undecided:
            self._give_up(undecided)

    def _request(self, case: _Case, tries: int) -> JudgeRequest:
        if case.last is None:
            return JudgeRequest(case.messages)
        messages = asking_again(case.messages, case.last.text, str(case.form))
        return JudgeRequest(messages, tries, case.form.opening)

    def _give_up(self, cases: list[_Case]) -> None:
        """Fails, or gives the score that the spec names for this. It warns as the count doubles."""
        grader, first = self._grader, cases[0]
        assert first.last
        cause = f"The judge's last words were {quoted_end(first.last.text)}"
        if first.last.finished:
            cause += f', and not "{first.form}". Make the rubric clearer, or use a stronger judge.'
        else:
            cause += f", where max_tokens ({grader.max_tokens}) cut it off. Raise that."
        if grader.unreadable_score is None:
            raise GraderFault(
                f"Its verdict cannot be read after {grader.retries + 1} tries. {cause} To go on "
                "with a warning, set the grader's unreadable_score.",
                [answer for case in cases for answer in case.answers],
            )
        for case in cases:
            case.scores = [grader.unreadable_score] * len(case.answers)
        self._unreadable += len(cases)
        if self._report and self._unreadable >= 2 * self._reported:
            self._reported = self._unreadable
            message = (
                f"{self._unreadable} of {self._judged} verdicts of the grader '{grader.label}' "
                f"could not be read, and count as {grader.unreadable_score:g}. {cause}"
            )
            self._report(Note(type=UNREADABLE_JUDGEMENT, level="warn", message=message))
