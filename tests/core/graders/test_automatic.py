import json

import pytest

from core.graders import Answer
from core.graders.automatic import compare, detect_kind

FIND = {"name": "find", "arguments": {"place": "Oslo", "open": True}}


def said(*texts):
    return [{"role": "assistant", "content": text} for text in texts]


def tagged(*calls):
    return "".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls)


CALLING = {**said("")[0], "tool_calls": [{"type": "function", "function": FIND}]}
KINDS = {
    "two classes": (said("yes", "no", "yes ", "no"), "labels"),
    "few rows of many classes": (said(*(f"intent_{n % 16}" for n in range(20))), "labels"),
    "labels after thinking": (said(*(f"<think>\n{n}\n</think>\nspam" for n in range(9))), "labels"),
    "digits": (said(*"0101201"), "labels"),
    "objects that repeat": (said(*['{"a": 1}'] * 9, "sorry"), "json"),
    "fenced": (said("```json\n[1]\n```"), "json"),
    "calls among text": ([CALLING, *said("Hello.", "No.")], "tool_calls"),
    "calls as text": (said(tagged(FIND)), "tool_calls"),
    "short and all different": (said(*(f"DOE, J. ({n})" for n in range(50))), "text"),
    "one stock sentence": (
        said(*["I do not know"] * 30, *(f"It is on shelf number {n}" for n in range(20))),
        "text",
    ),
    "nothing": (said("", "<think>hm</think>"), None),
}


@pytest.mark.parametrize("case", KINDS)
def test_the_references_decide_the_kind(case):
    references, kind = KINDS[case]
    assert detect_kind(references) == kind


@pytest.mark.parametrize(
    ("kind", "completion", "reference", "scores", "is_correct"),
    [
        ("labels", "<think>ham?</think> spam\n", "spam", [1], True),
        ("labels", "Spam", "spam", [0], False),
        ("labels", "<think>spam", "spam", [0], False),
        ("labels", "not spam", "<think>x</think>spam", [0], False),
        ("json", '{"b":[1.0],"a":null}', '{"a": null, "b": [1]}', [1, 1], True),
        ("json", '{"a": 1}', '{"a": true}', [1, 0], False),
        ("json", "```json\n[1]\n```", "[1]", [0, 0], False),
        ("json", "```json\n[1]\n```", "```\n[1]\n```", [1, 1], True),
        ("tool_calls", tagged(FIND), "Hello.", [0, 0], False),
        ("tool_calls", "Hi!", "Hello.", [1, 1], True),
        ("tool_calls", tagged(FIND, FIND), tagged(FIND), [0, 0], False),
        ("text", "the cat sat down", "the dog sat down", [0.75, 0], None),
        ("text", "A b.", "A b.", [1, 1], True),
    ],
)
def test_a_completion_is_compared_with_its_reference(
    kind, completion, reference, scores, is_correct
):
    match = compare(kind, Answer(completion=completion, reference=reference))
    assert (list(match.scores.values()), match.is_correct) == (scores, is_correct)


def test_the_function_and_its_arguments_are_judged_apart():
    def scores(call):
        answer = Answer(completion=tagged(call), reference="", reference_calls=[FIND])
        return compare("tool_calls", answer).scores

    assert scores(FIND) == {"right_function": 1, "right_arguments": 1}
    assert scores(FIND | {"arguments": {}}) == {"right_function": 1, "right_arguments": 0}
    assert scores(FIND | {"name": "look"}) == {"right_function": 0, "right_arguments": 0}


@pytest.mark.parametrize("kind", ["labels", "json", "tool_calls", "text"])
def test_a_row_without_a_reference_is_not_judged(kind):
    assert compare(kind, Answer(completion="x")) is None
