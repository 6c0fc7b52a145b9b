"""Graders of a completion's text and shape."""

import unicodedata

import regex
from rapidfuzz.distance import Indel

from core.graders.answer import Answer, GraderFault
from core.graders.overlap import OVERLAPS
from core.graders.rows import graded_text, sides_of
from core.spec.graders import (
    ContainsGrader,
    ExactGrader,
    LengthGrader,
    SimilarityGrader,
    ThinkFormatGrader,
)

# In scripts that put no spaces between words, each character counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
# No language stacks this many combining marks, and normalising them takes quadratic time.
_PILE_OF_MARKS = regex.compile(r"\p{M}{31}")


def exact(grader: ExactGrader, answer: Answer) -> float:
    text, reference = _both(grader, answer)
    return float((text == reference) != grader.invert)


def contains(grader: ContainsGrader, answer: Answer) -> float:
    text, reference = _both(grader, answer)
    return float(bool(reference) and reference in text)


def similarity(grader: SimilarityGrader, answer: Answer) -> float:
    text, reference = _both(grader, answer)
    if text == reference:  # also where it has too few words for the metric
        return 1.0
    if grader.metric == "fuzzy":
        return Indel.normalized_similarity(text, reference)
    words, wanted = _WORD.findall(text), _WORD.findall(reference)
    return OVERLAPS[grader.metric](words, wanted) if words and wanted else 0.0


def length(grader: LengthGrader, answer: Answer) -> float:
    size = answer.tokens if grader.unit == "tokens" else len(graded_text(grader, answer))
    if size is None:
        raise GraderFault('The length in tokens is not known. Give `tokens`, or use "characters".')
    if grader.max is not None and not answer.finished:  # it was cut off, so its true length is more
        return 0.0
    beyond = max((grader.min or 0) - size, 0 if grader.max is None else size - grader.max, 0)
    return max(0.0, 1 - beyond / (grader.margin or 1))


def think_format(_: ThinkFormatGrader, answer: Answer) -> float:
    return float(answer.thinks_once_and_answers)


def _both(
    grader: ExactGrader | ContainsGrader | SimilarityGrader, answer: Answer
) -> tuple[str, str]:
    text, reference = map(composed, sides_of(grader, answer))
    return (text.casefold(), reference.casefold()) if grader.ignore_case else (text, reference)


def composed(text: str) -> str:
    """Returns the text in Unicode's NFC form, the only one that many models can write."""
    return text if _PILE_OF_MARKS.search(text) else unicodedata.normalize("NFC", text)
