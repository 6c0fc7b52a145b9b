"""Decides which completions are right, and counts the confusions between labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from core.data.example import Message
from core.data.planned_rows import PlannedRow
from core.graders import Answer
from core.graders.automatic import LABEL_CHARACTERS, as_label, compare, detect_kind
from core.spec.graders import ComparingGrader, Grader, SimilarityGrader
from core.spec.predictions import Confusion
from core.spec.report import CompletionKind

SAMPLED_REFERENCES = 1000
LISTED_CONFUSIONS = 20
# A model that rambles makes a new confusion in each row. Beyond this many, the rarest are dropped.
MOST_COUNTED_CONFUSIONS = 100_000
_MEASURES = {
    "labels": "exact match",
    "json": "equal JSON",
    "tool_calls": "the function and its arguments",
    "text": "exact match, so other wordings count as wrong",
}


class Judge:
    """Graders that pass or fail a completion against a reference decide, if the job has any.
    Otherwise the measure that suits the references does."""

    def __init__(
        self, graders: list[Grader], rows: Iterable[PlannedRow], kind: CompletionKind | None = None
    ) -> None:
        """`kind` is that of the references, if the model tells it."""
        self._deciding = [grader.label for grader in graders if _passes_or_fails(grader)]
        self._kind = kind or detect_kind(islice(_references(rows), SAMPLED_REFERENCES))
        self._confusions: Counter[tuple[str, str]] = Counter()
        self._sums: dict[str, float] = defaultdict(float)
        self._measured = 0

    @property
    def name(self) -> str | None:
        if self._deciding:
            return " and ".join(f"the grader '{label}'" for label in self._deciding)
        return self._kind and _MEASURES[self._kind]

    def is_correct(self, answer: Answer, scores: dict[str, float]) -> bool | None:
        """Judges a completion and counts it. Returns None if its row has nothing to go by."""
        match = compare(self._kind, answer) if self._kind else None
        if match:
            self._measured += 1
            for name, score in match.scores.items():
                self._sums[name] += score
        if self._deciding:
            correct = all(scores[label] >= 1 for label in self._deciding) if scores else None
        else:
            correct = bool(match.is_correct) if match else None
        if correct is False and match and not match.is_correct and self._kind == "labels":
            self._count_confusion(answer)
        return correct

    def measures(self) -> dict[str, float]:
        return {name: total / self._measured for name, total in self._sums.items()}

    def confusions(self) -> list[Confusion]:
        return [
            Confusion(reference=reference, answer=answer, rows=rows)
            for (reference, answer), rows in self._confusions.most_common(LISTED_CONFUSIONS)
        ]

    def _count_confusion(self, answer: Answer) -> None:
        wanted, given = (as_label(text) for text in (answer.reference or "", answer.text))
        self._confusions[wanted[:LABEL_CHARACTERS], given[:LABEL_CHARACTERS]] += 1
        if len(self._confusions) > MOST_COUNTED_CONFUSIONS:
            commonest = self._confusions.most_common(MOST_COUNTED_CONFUSIONS // 2)
            self._confusions = Counter(dict(commonest))


def _passes_or_fails(grader: Grader) -> bool:
    is_binary = isinstance(grader, ComparingGrader) and not isinstance(grader, SimilarityGrader)
    return is_binary and grader.weight > 0


def _references(rows: Iterable[PlannedRow]) -> Iterator[Message]:
    for row in rows:
        if (text := row.about.get("reference")) is not None:
            message: Message = {"role": "assistant", "content": text}
            if calls := row.about.get("reference_calls"):
                message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
            yield message
