"""The request for a sweep: its trials, its rounds and its refusals."""

import pytest
from pydantic import ValidationError

from core.spec.sweep import MAX_TRIALS, SweepSpec

SPEC = {"model": "a/b", "data": {"train": {"sample": "tickets"}}}
RATE = "training.learning_rate"


def sweep(grid=None, **spec):
    return SweepSpec(spec=SPEC | spec, grid=grid)


@pytest.mark.parametrize("trials", [5, 6, 7, 8, 9, 12, 30, MAX_TRIALS])
def test_five_trials_or_more_take_at_most_three_fifths_of_the_grids_steps(trials):
    rounds = sweep({"lora.r": list(range(1, trials + 1))}).rounds()
    before = [0, *(each.share for each in rounds)]
    steps = sum(
        each.trials * (each.share - done) for each, done in zip(rounds, before, strict=False)
    )
    assert steps <= 0.6 * trials
    assert (rounds[0].trials, rounds[-1].trials, rounds[-1].share) == (trials, 2, 1)


def test_with_no_grid_the_rate_is_varied_around_the_specs_own():
    request = sweep(training={"learning_rate_multiplier": 2}, name="tickets", metadata={"a": "b"})
    trials = [request.trial_spec(each, "sweep-1") for each in request.combinations()]
    assert [each.training.learning_rate_multiplier for each in trials] == [0.5, 1, 2, 4, 8]
    assert trials[0].name == "tickets learning_rate_multiplier=0.5"
    assert trials[0].metadata == {"a": "b", "sweep": "sweep-1"}


def test_trials_of_different_lengths_are_measured_on_as_many_rows():
    request = sweep({"training.epochs": [1, 30]})
    rows = {request.trial_spec(each, "s").evaluation.max_rows for each in request.combinations()}
    assert rows == {500}


def test_losses_with_different_betas_do_not_rank():
    assert sweep({"algorithm.beta": [0.1, 0.5]}, algorithm="dpo").resolved_metric == "accuracy"
    assert sweep({RATE: [0.1, 0.5]}, algorithm="dpo").resolved_metric == "loss"


@pytest.mark.parametrize(
    ("grid", "spec", "field", "words"),
    [
        ({RATE: [1e-3]}, {}, "grid", "2 to 100 trials"),
        ({RATE: [1e-3, 0.001]}, {}, f"grid.{RATE}", "twice"),
        ({RATE: [1e-3, -1]}, {}, f"grid.{RATE}", "With learning_rate=-1"),
        ({"training.learning_rat": [1, 2]}, {}, "grid.training.learning_rat", "'learning_rate'"),
        ({"training.seed": [1, 2]}, {}, "grid.training.seed", "held-out rows"),
        ({"model": ["a/b", "c/d"]}, {}, "grid.model", "ordinary jobs"),
        ({"lora.r": [4, 8]}, {"lora": None}, "grid.lora.r", "`lora` has no fields"),
        (
            {"training.epochs": [1, 2]},
            {"training": {"max_steps": 3}},
            "grid.training.epochs",
            "max",
        ),
        (None, {"algorithm": "merge", "data": None}, "spec.algorithm", "jobs that train"),
    ],
)
def test_a_grid_that_cannot_be_ranked_is_refused_with_its_field(grid, spec, field, words):
    with pytest.raises(ValidationError) as raised:
        sweep(grid, **spec)
    [problem] = raised.value.errors()
    assert problem["ctx"]["field"] == field and words in problem["msg"]
