"""Templates over parts of rows and answers, measures of overlap, and formulas."""

import math

import pytest
from pydantic import ValidationError

from core.data.template import RowError
from core.errors import TuneryError
from core.graders import Answer
from tests.support.graders import GRADERS, grader_set, score

ROW = {"truth": {"city": "Oslo", "tags": ["a", 7], "note": ""}, "a.b": "dotted", "a": {"b": "deep"}}
CALL = 'On it. <tool_call>{"name": "find", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.mark.parametrize(
    ("grader", "completion", "expected"),
    [
        ({"reference": "{truth.city}"}, "Oslo", 1),
        ({"reference": "{a.b}"}, "dotted", 1),
        ({"input": "{@json.n[1]}", "reference": "{truth.tags[-1]}"}, '{"n": [1, 7]}', 1),
        ({"input": "{@json.n}", "reference": "{truth.city}"}, '<think>x</think>{"n": "Oslo"}', 1),
        ({"input": "{@json.n}", "reference": "{truth.note}"}, '{"n": ""}', 1),
        ({"input": "{@json.n}", "reference": "{truth.note}"}, "{}", 0),
        ({"input": "{@json.n}", "reference": "x", "invert": True}, '{"n": "y"}', 1),
        ({"input": "{@json.n}", "reference": "x", "invert": True}, '{"n": "x"}', 0),
        ({"input": "{@json.n}", "reference": "x", "invert": True}, "not JSON", 0),
        ({"input": "{@json[0]}", "reference": "O"}, '"Oslo"', 0),
        ({"input": "find", "reference": "{@calls[0].function.name}"}, CALL, 1),
        (
            {"input": "{@calls[0].function.arguments}", "reference": '{{"city": "{truth.city}"}}'},
            CALL,
            1,
        ),
        ({"input": "find", "reference": "{@calls[0].function.name}"}, "find", 0),
        ({"type": "contains", "input": "{truth.city}", "reference": "{@text}"}, "slo", 1),
        ({"type": "contains", "input": "{truth.city}", "reference": "{@text}"}, "", 0),
    ],
)
def test_a_template_reads_parts_of_the_row_and_the_answer(grader, completion, expected):
    assert score({"type": "exact"} | grader, completion, columns=ROW) == expected


def test_a_row_that_lacks_a_part_is_named_though_no_answer_is_there_yet():
    with grader_set(
        {"type": "exact", "input": "{@json.n}", "reference": "{truth.city}"}
    ) as graders:
        graders.check_row(Answer(columns=ROW))
        with pytest.raises(RowError, match="no column 'truth.city'"):
            graders.check_row(Answer(columns={"truth": "Oslo"}))


@pytest.mark.parametrize(
    ("metric", "completion", "expected"),
    [
        ("rouge_3", "the cat sat on a mat", 2 * 2 / 8),
        ("rouge_4", "the cat sat on a mat", 2 * 1 / 6),
        ("rouge_5", "the cat sat on a mat", 0),
        ("rouge_5", "the cat", 0),
        ("bleu", "the cat sat on a mat", (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25),
        ("bleu", "the cat", math.exp(1 - 6 / 2)),
        ("bleu", "dog", 0),
        ("gleu", "the cat sat on a mat", (5 + 3 + 2 + 1) / 18),
        ("meteor", "cats sat", (1 / 3) / (0.9 + 0.1 / 3) * (1 - 0.5 * (1 / 2) ** 3)),
    ],
)
def test_overlap_is_as_worked_out_by_hand(metric, completion, expected):
    grader = {"type": "similarity", "metric": metric}
    assert score(grader, completion, reference="The cat sat on the mat.") == pytest.approx(expected)


def with_formula(formula):
    parts = [("pass", "a"), ("miss", "z")]
    graders = [{"type": "contains", "name": n, "reference": text, "weight": 0} for n, text in parts]
    return [*graders, {"type": "formula", "formula": formula}]


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("(pass + miss) / 2", 0.5),
        (" 1 + 2 * 3 ^ 2\n- -pass", 20),
        ("max(pass, miss, 0.3) * min(1e-1) + abs(-2)", 2.1),
        ("floor(1.5) + ceil(1.5) + sqrt(4) + log(exp(pass))", 6),
    ],
)
def test_a_formula_is_worked_out_from_the_graders_before_it(formula, expected):
    with grader_set(*with_formula(formula)) as graders:
        grades = graders.grade([Answer(completion="a")])
    assert grades.rewards == [pytest.approx(expected)] and grades.scores["pass"] == [1]


@pytest.mark.parametrize(
    ("formula", "words"),
    [
        ("pas", "Did you mean 'pass'"),
        ("formula", "No grader before it"),
        ("pass.real", "more than arithmetic"),
        ("print(1)", "more than arithmetic"),
        ("log(1, 2)", "more than arithmetic"),
        ("pass # miss", "Not a formula"),
        ("pass if miss else 0", "Not a formula"),
        ("-" * 500 + "1", "nested"),
    ],
)
def test_what_is_not_arithmetic_over_earlier_graders_is_refused(formula, words):
    with pytest.raises(ValidationError, match=words):
        GRADERS.validate_python(with_formula(formula))


@pytest.mark.parametrize("formula", ["pass / miss", "log(miss)", "9^9^9^9", "(miss - 1) ^ 0.5"])
def test_a_formula_without_a_value_fails_and_never_scores_0(formula):
    with (
        grader_set(*with_formula(formula)) as graders,
        pytest.raises(TuneryError, match="no finite"),
    ):
        graders.grade([Answer(completion="a")])
