"""Scores completions without a grader, by measures chosen to suit the rows' own completions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

from core.data.example import FunctionCall, Message
from core.graders.answer import Answer, without_thinking
from core.graders.json_text import comparable, parse_json
from core.graders.rows import MAX_ROW_CHARACTERS
from core.graders.text import composed, similarity
from core.spec.graders import SimilarityGrader
from core.spec.report import CompletionKind

# Data for tool use also has rows in which the right thing is to call nothing.
SHARE_WITH_CALLS = 0.25
USUAL_SHARE = 0.8  # of the references, which lets a few odd rows pass
LABEL_CHARACTERS = 100
FEW_WORDS = 4
_ROUGE_L = SimilarityGrader(type="similarity", metric="rouge_l")


@dataclass(frozen=True)
class Match:
    """How one completion compares with its row's own."""

    scores: dict[str, float]  # each from 0 to 1, by the name of the measure
    is_correct: bool | None  # None for text that differs, since other wordings may be right too


def detect_kind(references: Iterable[Message]) -> CompletionKind | None:
    """Returns the kind of these reference completions, or None if all of them are empty.

    A sample of a thousand or so is enough.
    """
    texts, with_calls = [], 0
    for message in references:
        if message.get("tool_calls") or Answer(completion=message["content"]).tool_calls:
            with_calls += 1
        elif text := without_thinking(message["content"]):
            texts.append(text)
    if with_calls and with_calls >= SHARE_WITH_CALLS * (with_calls + len(texts)):
        return "tool_calls"
    if not texts:
        return None
    if sum(map(_is_json_structure, texts)) >= USUAL_SHARE * len(texts):
        return "json"
    return "labels" if _are_labels(texts) else "text"


def compare(kind: CompletionKind, answer: Answer) -> Match | None:
    """Compares a completion with its row's own, or returns None if the row has none of this kind.

    The thinking of both is left out.
    """
    reference = without_thinking(answer.reference or "")
    if kind == "tool_calls":
        wanted = answer.reference_calls or Answer(completion=reference).tool_calls
        return _compare_calls(answer.tool_calls, wanted) if wanted or reference else None
    if not reference:
        return None
    if kind == "json":
        return _compare_json(answer.text, reference) if _is_json_structure(reference) else None
    if kind == "labels":
        is_equal = as_label(answer.text) == as_label(reference)
        return Match({"exact_match": float(is_equal)}, is_equal)
    is_equal = composed(answer.text) == composed(reference)
    if answer.text and not answer.finished:  # The length limit is not the model's fault.
        reference = reference[: len(answer.text)]
    overlap = similarity(_ROUGE_L, replace(answer, reference=reference[:MAX_ROW_CHARACTERS]))
    return Match({"similarity": overlap, "exact_match": float(is_equal)}, is_equal or None)


def as_label(text: str) -> str:
    """Returns the form in which labels are compared: without thinking or outer spaces."""
    return composed(without_thinking(text))


def _are_labels(texts: list[str]) -> bool:
    """Whether the texts are short and repeat. A small sample of many classes repeats little, so
    less is asked of texts that have only a few words."""
    short = [as_label(text) for text in texts if len(text) <= LABEL_CHARACTERS and "\n" not in text]
    if len(short) < USUAL_SHARE * len(texts):
        return False
    counts = Counter(short)
    if len(counts) <= len(short) / 2 and sum(n == 1 for n in counts.values()) <= len(short) / 4:
        return True
    repeated = sum(count for count in counts.values() if count > 1)
    return repeated >= len(short) / 4 and all(len(label.split()) <= FEW_WORDS for label in counts)


def _is_json_structure(text: str) -> bool:
    try:
        return isinstance(parse_json(text, allow_code_fence=True), dict | list)
    except ValueError:
        return False


def _compare_json(text: str, reference: str) -> Match:
    """Compares two values. A code fence is allowed only if the reference has one."""
    try:
        value = parse_json(text, allow_code_fence=reference.startswith("```"))
    except ValueError:
        return Match({"json_valid": 0.0, "json_equal": 0.0}, False)
    is_equal = comparable(value) == comparable(parse_json(reference, allow_code_fence=True))
    return Match({"json_valid": 1.0, "json_equal": float(is_equal)}, is_equal)


def _compare_calls(calls: list[FunctionCall], wanted: list[FunctionCall]) -> Match:
    """Compares the calls in any order. Where the row calls nothing, the model must not either."""
    same_names = Counter(c["name"] for c in calls) == Counter(c["name"] for c in wanted)
    same_calls = Counter(map(comparable, calls)) == Counter(map(comparable, wanted))
    scores = {"right_function": float(same_names), "right_arguments": float(same_calls)}
    return Match(scores, same_calls)
