import pytest

from core.data.template import RowError
from core.graders import Answer
from tests.support.graders import grader_set, rewards


@pytest.fixture(scope="module")
def graders():
    """One for all the cases, since its process takes a second to import SymPy."""
    marked = {"type": "math", "timeout_seconds": 1.0}
    with grader_set(marked) as started:
        yield started


@pytest.mark.parametrize(
    ("reference", "right", "wrong"),
    [
        (
            "2x+1",
            ["The derivative is 1 + 2x.", r"$\boxed{f'(x) = 2x+1}$", "#### 2*x+1"],
            ["1", "2"],
        ),
        ("(2, 3)", ["They meet at (2,3).", r"\boxed{\left(2, 3\right)}"], ["3", "(3, 2)"]),
        ("- 7", ["It is -7 now.", "3 - 10 = -7", "<answer>-7</answer>"], ["7", "x - 7"]),
        (r"\frac { 3 } { 2 }", ["1.5", "So $3/2$ cups.", "\\[\n\\dfrac{6}{4}\n\\]"], ["2", "3"]),
        ("2", ["**2**", "Answer: 2 apples"], ["It is 2x+1", "2t", r"\boxed{2 c}", "2 or 3", ""]),
        ("1", ["1.0"], ["It is 2x+1", "ab + 1", "3 apples + 1", r"\boxed{0} or \boxed{1}"]),
        (r"$[1, \infty)$", [r"\boxed{[1,+\infty)}", "x >= 1", "[1, ∞)"], [r"(1, \infty)"]),
        (r"\{1, 2\}", [r"\boxed{2} and \boxed{1}", "The roots are 2 and 1."], ["1", "1, 2, 3"]),
        (r"2\sqrt{3}", ["sqrt(12)", "2√3", "3.464102"], ["2", "3", "3.46"]),
        (r"\frac{\pi}{2}", ["pi/2", "It is π/2."], ["2", "pi"]),
        ("5", ["2(3) - 1"], ["2(3)", "2 3", "(2)(3)", "not 5", "3 plus 5", r"\boxed{5}x + 1"]),
        ("1 000", ["10^3", "$1000/day"], ["1", "0", "minus 1000"]),
        ("1 1/2", ["1.5", r"\frac{6}{4}"], ["1", "1/2"]),
        ("1+2i", ["2 i + 1"], ["1-2i"]),
        ("y = x^2 - 1", ["y = (x-1)(x+1)", "x**2 - 1"], ["y = x^2"]),
        (r"So $\boxed{12 \text{ cm}^2}$.", ["12", "It is 12 cm."], ["2", "12 million"]),
        ("3 * 6 = 18\n#### 1,800", ["1800", "It costs $1,800."], ["18", "800"]),
        ("0.0000002", [r"2 \times 10^{-7}"], ["0.0000001", "0"]),
        (r"\frac{1}{2^{99}}", ["2^{-99}"], [r"\frac{1}{2^{98}}"]),
        (r"\text{(B)}", [r"\boxed{\text{(B)}}", "B"], ["C"]),
    ],
)
def test_an_equal_expression_scores_and_no_other(graders, reference, right, wrong):
    completions = [*right, *wrong]
    scores = dict(
        zip(completions, rewards(graders, *completions, reference=reference), strict=True)
    )
    assert scores == dict.fromkeys(right, 1) | dict.fromkeys(wrong, 0)


@pytest.mark.parametrize("reference", ["many", "The answer is 5", r"\frac{1}{", "2 +", "yes"])
def test_a_reference_that_is_no_expression_is_a_bad_row(graders, reference):
    with pytest.raises(RowError, match="no expression that can be parsed"):
        graders.check_row(Answer(reference=reference))


def test_an_answer_that_takes_too_long_scores_0_and_the_job_goes_on(graders, caplog):
    assert rewards(graders, r"\boxed{9^{9^{9^9}}}", "x + 1", reference="1+x") == [0, 1]
    assert "could not compare" in caplog.text
