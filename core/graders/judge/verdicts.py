"""The forms in which a judge gives its verdict, and how each is read.

Only a verdict that can be read in one way counts. No number is picked out of the judge's reasoning.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from core.graders.answer import without_thinking
from core.spec.judge import JudgeGrader

_DECORATION = " \t\r\n*_`\"'“”.[]"
_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)"
_SCORE = re.compile(rf"({_NUMBER})[*\]]*(?:\s*(?:/|out of)\s*({_NUMBER}))?[*\].]*(?:\s+\([^\d]*)?")
# A verdict starts a line or a sentence. So neither "Style score: 3" is one, nor a quotation of a
# completion that gives itself a score.
_BEFORE_VERDICT = r"(?:^|[.!?] )[-*_#` \t]*(?:(?:final|overall|total|my) )*"


@dataclass(frozen=True)
class VerdictForm:
    """A line such as `Score: 7`."""

    word: str
    hint: str  # what the judge is told to write after the word
    read_value: Callable[[str], list[float] | None]

    @property
    def opening(self) -> str:
        return f"{self.word}:"

    def __str__(self) -> str:
        return f"{self.opening} {self.hint}"

    def read(self, judgement: str) -> list[float] | None:
        """Returns a score for each completion that was judged, or None if there is no verdict."""
        text = without_thinking(judgement)
        with suppress(ValueError, AttributeError, RecursionError):
            fields = json.loads(text.strip("`").removeprefix("json"))
            fields = {key.casefold(): value for key, value in fields.items()}
            if (value := fields.get(self.word.casefold(), fields.get("result"))) is None:
                return None
            text = str(value)
        line = rf"{_BEFORE_VERDICT}{self.word}[*_ ]*[:\uff1a][*_\s]*(.*)"
        marked = re.findall(line, text, re.IGNORECASE | re.MULTILINE)
        return self.read_value((marked[-1] if marked else text).strip())


def verdict_form(grader: JudgeGrader, completions: int) -> VerdictForm:
    """Returns the form for judging this many completions together."""
    if completions > 1:
        hint = (
            f"the numbers of all {completions} completions from best to worst, joined by > or, "
            "for equally good ones, by ="
        )
        return VerdictForm("Ranking", hint, partial(_ranking, completions))
    if grader.labels:
        hint = f"one of {', '.join(grader.labels)}"
        return VerdictForm("Label", hint, partial(_label, grader.labels))
    hint = f"a number from {grader.range[0]:g} (worst) to {grader.range[1]:g} (best)"
    return VerdictForm("Score", hint, partial(_score, grader))


def _score(grader: JudgeGrader, value: str) -> list[float] | None:
    low, high = grader.range
    if not (found := _SCORE.fullmatch(value.lstrip("*`[\"'").rstrip("`\"'"))):
        return None
    score, out_of = float(found[1]), float(found[2] or high)
    if out_of != high or not low <= score <= high:
        return None
    return [(score - low) / (high - low) if grader.normalize else score]


def _label(labels: dict[str, float], value: str) -> list[float] | None:
    for written in (value, value.strip(_DECORATION)):
        for label, score in labels.items():
            if label.strip().casefold() == written.casefold():
                return [score]
    return None


def _ranking(completions: int, value: str) -> list[float] | None:
    """Gives each completion the share of the others that it beats. A tie counts as half."""
    value = re.sub(r"(?i)completions?|[#*\[\]\s]", "", value.strip(_DECORATION))
    if not re.fullmatch(r"[0-9]{1,4}([>=,][0-9]{1,4})*", value) or {",", ">"} <= set(value):
        return None
    tiers = [[int(number) for number in tier.split("=")] for tier in re.split("[>,]", value)]
    if sorted(number for tier in tiers for number in tier) != [*range(1, completions + 1)]:
        return None
    scores, below = [0.0] * completions, completions
    for tier in tiers:
        below -= len(tier)
        for number in tier:
            scores[number - 1] = (below + (len(tier) - 1) / 2) / (completions - 1)
    return scores
