"""Scores completions with an operator's plug-in, several at once if it allows that."""

import time
from typing import Any

from core.graders.answer import Answer, GraderFault
from core.graders.concurrent import with_retries
from core.graders.plugins import Source
from core.graders.process import GraderProcess
from core.protocol.grading import code_hash_note
from core.protocol.tasks import Note, Reporter
from core.spec.graders import PythonGrader

# A plug-in that grades one completion at a time is pointed out if it is slower than both of these.
SLOW_ANSWER_SECONDS, SLOW_BATCH_SECONDS = 0.2, 5.0


class PluginScorer:
    """Sends the plug-in's process as many completions at a time as may run at once.

    The process outlives an exception that is tried again, so the plug-in keeps its state.
    """

    def __init__(self, grader: PythonGrader, source: Source, report: Reporter | None) -> None:
        self._grader, self._report = grader, report or (lambda _: None)
        self._process = GraderProcess(grader, source)
        self._sha256: str | None = None
        self._is_known_slow = False
        self._report_hash()

    def close(self) -> None:
        self._process.close()

    def __call__(self, answer: Answer) -> float:
        """Returns one score, from one try."""
        return self._scores_at_once([answer], retries=0)[0]

    def scores(self, answers: list[Answer]) -> list[float]:
        at_once = self._grader.concurrency or self._process.loaded["concurrency"]
        began, scores = time.monotonic(), []
        for first in range(0, len(answers), at_once):
            scores += self._scores_at_once(answers[first : first + at_once], self._grader.retries)
        if at_once == 1:
            self._point_out_if_slow(time.monotonic() - began, len(answers))
        return scores

    def _scores_at_once(self, answers: list[Answer], retries: int) -> list[float]:
        scores: dict[int, float] = {}

        def score_the_rest() -> None:
            rest = [row for row in range(len(answers)) if row not in scores]
            outcomes = dict(zip(rest, self._call([answers[row] for row in rest]), strict=True))
            scores.update({row: each["score"] for row, each in outcomes.items() if "score" in each})
            if failed := [row for row in rest if row not in scores]:
                raise GraderFault(outcomes[failed[0]]["fault"], [answers[failed[0]]])

        try:
            with_retries(score_the_rest, retries)
        except GraderFault:
            self.close()  # its state is in doubt, so the next call starts it again
            raise
        return [scores[row] for row in range(len(answers))]

    def _call(self, answers: list[Answer]) -> list[dict[str, Any]]:
        try:
            outcomes: list[dict[str, Any]] = self._process.call(answers)
        except GraderFault as fault:  # it crashed or hung, on any one of them
            fault.answers = answers
            raise
        self._report_hash()  # a process that was started again has loaded the file again
        return outcomes

    def _report_hash(self) -> None:
        if (sha256 := self._process.loaded["sha256"]) != self._sha256:
            self._sha256 = sha256
            self._report(code_hash_note(f"plug-in/{self._grader.plugin}", sha256))

    def _point_out_if_slow(self, seconds: float, count: int) -> None:
        is_slow = seconds > max(SLOW_BATCH_SECONDS, SLOW_ANSWER_SECONDS * count)
        if is_slow and count > 1 and not (self._is_known_slow or self._grader.concurrency):
            self._is_known_slow = True
            message = (
                f"The plug-in '{self._grader.plugin}' took {seconds:.0f} s for {count} "
                "completions, one at a time. If it mostly waits, and is safe to call from several "
                "threads, set its `concurrency`."
            )
            self._report(Note(type="slow_grader", level="warn", message=message))
