"""What the plan says of graders that cannot do their job."""

import pytest

from core.graders import Answer
from core.planning.grader_review import GraderReview
from core.spec.job import JobSpec
from tests.support.graders import grader_set, score

FORMAT = r"(?s)^<think>.*?</think>\s*<answer>.*?</answer>$"
COUNTING = [str(number) for number in range(12)]


def warnings(graders, references=COUNTING, roots=(), **spec):
    algorithm = {"name": "grpo", "graders": graders}
    job = JobSpec.model_validate(
        {"model": "m", "data": {"train": "f"}, "algorithm": algorithm} | spec
    )
    with grader_set(*graders, roots=roots) as started:
        review = GraderReview(job.objective.graders, started)
        for line, reference in enumerate(references, 1):
            prompt = [{"role": "user", "content": "How many?"}]
            review.add(Answer(prompt, reference=reference, columns={"truth": reference}, line=line))
        return list(review.warnings(job, len))


@pytest.mark.parametrize(
    ("graders", "references", "words"),
    [
        ([{"type": "regex", "pattern": FORMAT}], COUNTING, '"include_thinking": true'),
        ([{"type": "contains", "reference": "</think>"}], COUNTING, "can never find one"),
        ([{"type": "regex", "pattern": "\boxed"}], COUNTING, "backslash twice"),
        ([{"type": "regex", "pattern": r"\d*"}], COUNTING, "gave 1 to all of 13 trial answers"),
        ([{"type": "exact", "reference": "truth"}], COUNTING, '"reference": "{truth}"'),
        (["exact"], ["a", "9 * 2 = 18\n#### 18"], "1 of 2 rows (first at line 2: '9 * 2"),
        (["exact"], ["145.0", "2"], "the same number written another way"),
        (["contains"], COUNTING, "inside wrong answers"),
        (["contains"], ["yes", "no"], "1 of 2 rows"),
        (["numeric"], ["4"] * 10, "same reference in all 10 rows"),
        ([{"type": "numeric", "tolerance": 100}], COUNTING, "Lower its `tolerance`"),
        (["math"], ["x+1", "1 < x <= 2", r"\log_2 n", r"\bar{x}"], "1 of 4 rows (first at line 4"),
        ([{"type": "length", "min": 300}], COUNTING, "beyond max_new_tokens (256)"),
        (["numeric", {"type": "formula", "formula": "numeric * 0"}], COUNTING, "the same score"),
        ([{"type": "numeric", "weight": 0}], COUNTING, "every reward is 0"),
    ],
)
def test_a_grader_that_cannot_do_its_job_gets_one_warning(graders, references, words):
    [warning] = warnings(graders, references)
    assert words in warning


def test_sound_graders_get_none():
    graders = [
        *("exact", "similarity", "think_format", "json"),
        {"type": "numeric", "require_marker": True, "tolerance": 1.5},
        {"type": "regex", "pattern": FORMAT, "include_thinking": True},
        {"type": "contains", "reference": "please"},
        {"type": "exact", "input": "{@json.count}", "reference": "{truth}"},
        {"type": "length", "min": 256},
        {"type": "formula", "formula": "exact * floor(similarity)"},
    ]
    assert warnings(graders) == []


def test_a_think_block_cannot_be_rewarded_with_thinking_off():
    [warning] = warnings(["think_format"], chat_template_args={"enable_thinking": False})
    assert "turns thinking off" in warning


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("0.5", "gave 0.5 to all"),
        ("float(answer.text) * 0", "fails on the answer 'I do not know.'"),
    ],
)
def test_a_plugin_is_tried_on_wrong_answers_too(tmp_path, body, words):
    (tmp_path / "mine.py").write_text(f"def grade(answer):\n    return {body}\n")
    [warning] = warnings([{"type": "python", "plugin": "mine"}], roots=[tmp_path])
    assert words in warning


@pytest.mark.parametrize(
    "grader",
    [
        {"type": "regex", "pattern": FORMAT},
        {"type": "contains", "reference": "<think>7"},
        {"type": "contains", "input": "{@text}", "reference": "<think>7"},
        {"type": "numeric", "reference": "7"},
        {"type": "length", "unit": "characters", "min": 25},
    ],
)
def test_a_grader_can_ask_for_the_whole_completion(grader):
    rest, whole = "7</think>\n<answer>a</answer>", grader | {"include_thinking": True}
    assert score(grader, f"<think>{rest}") == 0
    assert score(whole, f"<think>{rest}") == score(whole, rest, opened_thinking=True) == 1


def test_the_plan_has_the_warnings_for_rl_and_for_the_report(rig, tiny):
    rows = [{"question": f"{number}+1?", "answer": str(number + 1)} for number in range(12)]
    graders, data = [{"type": "regex", "pattern": FORMAT}], {"eval_fraction": 0.25}
    for spec in (
        {"algorithm": {"name": "grpo", "graders": graders, "max_new_tokens": 8}},
        {"evaluation": {"graders": graders}},
    ):
        plan = rig.plan(tiny(), rows, data=data, **spec)
        assert sum("include_thinking" in warning for warning in plan.warnings) == 1


def test_the_plan_sends_references_that_are_no_numbers_to_the_math_grader(rig, tiny):
    references = ["- 7", r"\frac { 3 } { 2 }", "(2, 3)", "2x+1", "3:30"]
    rows = [{"question": f"Say {n}.", "answer": text} for n, text in enumerate(references)]

    def rejections(grader):
        algorithm = {"name": "grpo", "graders": [grader], "max_new_tokens": 8}
        return rig.plan(tiny(), rows, algorithm=algorithm, data={"on_bad_row": "skip"}).rejections

    refused = rejections("numeric")
    assert [line for each in refused for line in each.lines] == [3, 4, 5]
    assert all("`math`" in each.reason for each in refused)
    assert rejections("math") == []
