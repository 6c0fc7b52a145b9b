"""Jobs that an earlier release planned, with references that a plan now refuses."""

import pytest

from core.errors import TuneryError
from tests.support.graders import grader_set, rewards


@pytest.mark.parametrize(
    ("reference", "expected"),
    [
        ("18 apples", [1, 0, 0]),
        ("She has $18 left.", [1, 0, 0]),
        ("18 apples in 3 bags", [0, 0, 0]),
        ("2x+18", [0, 0, 0]),
        (r"\sqrt{18}", [0, 0, 0]),
        ("3:18", [0, 0, 0]),
    ],
)
def test_a_loose_reference_rewards_no_wrong_answer_and_is_reported_once(reference, expected):
    notes = []
    with grader_set("numeric", report=notes.append) as graders:
        assert rewards(graders, "18", "3", "apples", reference=reference, line=7) == expected
    [note] = notes
    assert note.level == "warn" and f"'{reference}' on line 7" in note.message
    with grader_set("numeric") as graders, pytest.raises(TuneryError, match="no plain number"):
        rewards(graders, "18", reference=reference)
