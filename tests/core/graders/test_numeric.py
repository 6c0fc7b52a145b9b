from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.data.template import RowError
from core.graders import Answer
from core.graders.number_text import final_number
from tests.support.graders import grader_set, score

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("9 * 2 = $<<9*2=18>>18 a day.\n#### 1,234", 1234),
        ("#### -5\nChecked in 2 ways.", -5),
        ("#### **$7.50**", "7.5"),
        ("#### 1. Add\nSo it is 42.", 42),
        (r"\boxed{3}, or rather \boxed{4}, in 2 steps", 4),
        (r"\boxed{\frac{3}{4}}", "3/4"),
        (r"\boxed{-\dfrac{1}{2}}", "-1/2"),
        (r"\boxed{\frac12}", "1/2"),
        (r"\boxed{2\frac{1}{2}}", "5/2"),
        (r"\boxed{\$1{,}000}", 1000),
        (r"\boxed{10,\!080}", 10080),
        (r"\boxed{x = {5}}", 5),
        (r"\boxed{12 \text{ cm}^2}", 12),
        (r"\boxed{\textbf{90}^\circ}", 90),
        (r"\boxed{3 \times 10^{-2}}", "0.03"),
        (r"\boxed{1e3}", 1000),
        ("It costs -$1,234.50.", "-1234.5"),
        ("It falls to \u22123 degrees", -3),
        ("- 7", -7),
        ("So x = - 7.", -7),
        ("It is negative 7", -7),
        ("What is left:\n- 7 apples", 7),
        (r"\frac { 3 } { 2 }", "3/2"),
        ("1½ cups", "3/2"),
        ("1 000 000", 10**6),
        ("2.5 million", 2_500_000),
        ("In 2020, 30 people came.", 30),
        ("Step 3: 30", 30),
        ("9 * 2 = <<9*2=18>>18km", 18),
        ("9 * 2 -> 18!", 18),
        ("<b>18</b>", 18),
        ("That's 18 - the total.", 18),
        ("#### x = 4", 4),
        ("#### Step 2\nIt is 5.", 5),
        (r"$\boxed{4}$, \boxed{4}", 4),
        ("about .5", "0.5"),
        ("so...5", 5),
        ("1 1/2 cups", "3/2"),
        ("25 m^2", 25),
        ("答案是-42。", -42),
        ("9007199254740993", 9007199254740993),
        ("no idea", None),
        ("1/0", None),
        (r"\boxed{3 or 7}", None),
        (r"\boxed{2x}", None),
        (r"\boxed{2 ab}", None),
        (r"\boxed{2} + 1", None),
        (r"\boxed{9 \times 2 = 18}", 18),
        (r"\boxed{2\sqrt{3}}", None),
        (r"5, so \boxed{}", None),
        (r"\boxed{12", None),
        (r"it is \sqrt{2}", None),
        (r"it is \frac{\pi}{2}", None),
        (r"#### 2\pi", None),
        ("2^10", None),
        ("1e999999999", None),
        pytest.param("9" * 5000, None, id="5000 digits"),
    ],
)
def test_the_final_number_is_read(text, value):
    number = final_number(text)
    assert (number and number.value) == (value and Fraction(value))


NOT_ONE_NUMBER = [
    *("x > - 2", r"[2,+\infty)", r"\sqrt[3]{4}", r"\{1\}"),
    *("2x+1", "2x + 1", "x - 1", "1 + x", "2x", "2 x", "3i", "2**3", "3²", "9 * 2", "3 minus 7"),
    *("3:30", "3 : 4", "(2, 3)", "[2,3)", "2, 3", "1,2,3", "12,3456", "10-15", "2024-03-05"),
    *("3 or 7", "3 and 7", "3 to 7", "x = 2, y = 3", "x < 3", r"x \le 3", r"\pm 3", "1.2.3"),
    *(r"\sin 30", "sqrt(2)", "f(3)", "A4", "x_1", r"0.\overline{3}", "5 out of 8", r"\frac{x}{2}"),
]


@pytest.mark.parametrize("text", NOT_ONE_NUMBER)
def test_a_part_of_an_expression_is_neither_an_answer_nor_a_reference(text):
    marked = [rf"So \boxed{{{text}}}.", f"Work.\n#### {text}"]
    for completion in [text, f"It is {text}.", f"It is ${text}$", *marked]:
        assert final_number(completion) is None, completion
    for reference in [text, *marked]:
        with pytest.raises(RowError, match="no plain number.*`math`"):
            grader_set("numeric").check_row(Answer(reference=reference))


@pytest.mark.parametrize(
    "reference",
    ["It is 18.", "18 apples", "#### 18\nor 19", r"\boxed{2} or \boxed{3}", r"\boxed{2x+y=5}"],
)
def test_a_reference_is_one_number_as_a_whole_or_ends_in_a_marked_one(reference):
    with pytest.raises(RowError, match="no plain number"):
        grader_set("numeric").check_row(Answer(reference=reference))


@pytest.mark.parametrize(
    ("options", "completion", "reference", "expected"),
    [
        ({}, "She makes $18.00.", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ({}, "18, no: 19", "#### 18", 0),
        ({}, "0", "0", 1),
        ({}, "-7", "- 7", 1),
        ({}, "7", "- 7", 0),
        ({}, "1.5", r"\frac { 3 } { 2 }", 1),
        ({}, "2", r"\frac { 3 } { 2 }", 0),
        ({}, "-0.5", r"$- \frac { 1 } { 2 }$", 1),
        ({}, "12", r"Its area is $\boxed{12 \text{ cm}^2}$ in all.", 1),
        ({}, r"\boxed{3} or \boxed{4}", "4", 0),
        ({}, "nothing", "0", 0),
        ({}, "50%", "50", 1),
        ({}, r"\boxed{50\%}", "1/2", 1),
        ({}, "0.5", "50 percent", 1),
        ({}, "0.5", "50", 0),
        ({}, "0.5%", "50%", 0),
        ({}, "0.333", "1/3", 0),
        ({"tolerance": 0.001}, "0.333", "1/3", 1),
        ({"tolerance": 0.3}, "1.3", "1", 1),
        ({"relative_tolerance": 0.01}, "-101", "-100", 1),
        ({"relative_tolerance": 0.01}, "-102", "-100", 0),
        ({"require_marker": True}, "18", "18", 0),
        ({"require_marker": True}, "#### 18", "18", 1),
    ],
)
def test_numbers_are_compared(options, completion, reference, expected):
    assert score({"type": "numeric"} | options, completion, reference=reference) == expected


@seeded
@given(
    st.decimals(-(10**12), 10**12, places=2),
    st.sampled_from(["{:f}", "{:,f}", "${:,f}", "{:e}"]),
    st.sampled_from(["In 3 steps: %s.", "#### %s\n4 left", r"so \boxed{%s} after 2 tries"]),
)
def test_a_number_is_read_back_however_it_is_written(value, style, sentence):
    assert final_number(sentence % style.format(value)).value == Fraction(value)


@seeded
@given(st.lists(st.sampled_from([*"0179٣²-+.,/ {}%$^e", r"\boxed{", r"\frac{", "}{", "####"])))
def test_no_text_fails_the_grader(parts):
    assert score("numeric", "".join(parts), reference="654321") == 0
