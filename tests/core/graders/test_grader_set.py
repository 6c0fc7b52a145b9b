import subprocess
import sys

import pytest

from core.data.template import RowError
from core.errors import TuneryError
from core.graders import Answer, try_graders
from core.protocol.tasks import Access
from core.spec.grader_trial import GraderTrial
from tests.support.graders import grader_set, rewards

JUDGE = {"type": "reward_model", "model": "job-1", "name": "judge"}


def test_the_reward_is_the_weighted_sum():
    def by_length(grader, answers):
        assert (grader.model, len(answers)) == ("job-1", 2)
        return [len(answer.text) for answer in answers]

    graders = grader_set("exact", {"type": "exact", "weight": -3}, JUDGE, model=by_length)
    grades = graders.grade([Answer(completion=text, reference="yes") for text in ("yes", "no")])
    assert graders.labels == ["exact", "exact_2", "judge"]
    assert grades.scores == {"exact": [1, 0], "exact_2": [1, 0], "judge": [3, 2]}
    assert grades.rewards == [1, 2]
    assert graders.grade([]).rewards == []


def column(name):
    return {"type": "contains", "reference": f"{{{name}}}"}


@pytest.mark.parametrize(
    ("grader", "row", "words"),
    [
        ("exact", {"columns": {"label": "a"}}, 'no reply .* "reference": "{label}"'),
        ("contains", {"reference": " "}, "no reply"),
        ("similarity", {"reference": "a" * 100_001}, "over 100,000 characters"),
        ("numeric", {"reference": "many"}, "no plain number: 'many'"),
        (column("lable"), {"columns": {"label": "a"}}, "Did you mean 'label'"),
        (column("label"), {"columns": {"label": ""}}, "'label' is empty"),
        (column("label"), {"columns": {"label": None}}, "'label' is empty"),
        (column("label.__class__"), {"columns": {"label": "a"}}, "no column 'label.__class__'"),
        (column("label!r"), {"columns": {"label": "a"}}, "no column 'label!r'"),
        ({"type": "regex", "pattern": "{label}"}, {"columns": {"x": 1}}, "Its columns: x"),
    ],
)
def test_a_row_that_a_grader_cannot_use_is_named_in_the_plan_and_in_the_job(grader, row, words):
    with grader_set("json", grader) as graders:
        with pytest.raises(RowError, match=f"'{graders.labels[1]}' cannot use it.*{words}"):
            graders.check_row(Answer(**row))
        with pytest.raises(TuneryError, match=f"failed on line 9.*{words}") as caught:
            graders.grade([Answer(line=9, **row)])
    assert (caught.value.code, caught.value.param) == ("grader_failed", "algorithm.graders.1")


def test_a_row_is_checked_without_a_completion_or_a_model():
    graders = grader_set("numeric", {"type": "length", "max": 5}, JUDGE, model=None)
    assert graders.check_row(Answer(reference="#### 4")) is None


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda *_: [1.0, float("nan")], "'judge' failed on line 2. It returned nan"),
        (lambda *_: [1.0], "1 scores for 2 answers"),
        (lambda *_: [1.0, 1e308], "line 2. Its score of 1e.308 overflows"),
        (lambda *_: 1 / 0, "lines 1, 2. It raised ZeroDivisionError"),
    ],
)
def test_a_reward_model_that_fails_is_named(model, words):
    graders = grader_set(JUDGE | {"weight": 10}, model=model, param="evaluation.graders")
    with pytest.raises(TuneryError, match=words) as caught:
        graders.grade([Answer(line=1), Answer(line=2)])
    assert (caught.value.code, caught.value.param) == ("grader_failed", "evaluation.graders.0")


def test_a_lack_of_memory_is_not_blamed_on_the_grader():
    def model(*_):
        raise RuntimeError("CUDA out of memory")

    with pytest.raises(RuntimeError, match="out of memory"):
        rewards(grader_set(JUDGE, model=model), "a")


@pytest.mark.parametrize("prompt", ["2+2?", [{"role": "user", "content": "2+2?"}]])
def test_a_trial_shows_the_scores_and_what_graders_saw(prompt):
    def model(_, answers):
        assert answers[0].messages == [{"role": "user", "content": "2+2?"}]
        return [0.5]

    trial = GraderTrial(
        graders=["numeric", {"type": "length", "max": 8, "weight": 2}, JUDGE],
        prompt=prompt,
        completion="<think>5?</think> It is 4.",
        reference="#### 4",
        tokens=8,
    )
    assert try_graders(trial, Access(), model).model_dump() == {
        "reward": 3.5,
        "scores": {"numeric": 1, "length": 1, "judge": 0.5},
        "answer": "It is 4.",
    }
    with pytest.raises(TuneryError, match="Give `tokens`") as caught:
        try_graders(trial.model_copy(update={"tokens": None}), Access(), model)
    assert caught.value.param == "graders.1"


def test_graders_import_no_training_library():
    code = "import sys, core.graders; print({'torch', 'transformers'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
