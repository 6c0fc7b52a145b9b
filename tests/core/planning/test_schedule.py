"""How many steps a job takes, and how long the plan expects them to last."""

import pytest
from pydantic import ValidationError

from core.planning.schedule import count_steps
from core.spec.data_summary import RowCounts
from core.spec.job import TrainingSpec
from tests.support.tiny import echo_rows


@pytest.mark.parametrize(("rows", "steps"), [(1, 20), (24, 60), (108, 70), (480, 60), (8000, 1000)])
def test_auto_epochs_repeat_only_a_small_file(rows, steps):
    assert count_steps(TrainingSpec(epochs="auto"), RowCounts(train=rows)) == steps
    assert count_steps(TrainingSpec(), RowCounts(train=rows)) == -(-rows // 8)


@pytest.mark.parametrize("epochs", ["Auto", "2", 0, None, True, float("inf")])
def test_other_epochs_are_refused_with_one_error(epochs):
    with pytest.raises(ValidationError) as refused:
        TrainingSpec(epochs=epochs)
    assert refused.value.error_count() == 1


def test_stored_whole_epochs_are_shown_without_a_warning():
    stored = TrainingSpec.model_construct(epochs=3)
    assert stored.model_dump(warnings="error")["epochs"] == 3


@pytest.mark.parametrize(
    ("training", "fix"),
    [({}, {"epochs": "auto"}), ({"max_steps": 3, "epochs": "auto"}, {"max_steps": 60})],
)
def test_a_short_run_gets_a_warning_whose_fix_ends_it(rig, tiny, training, fix):
    [proposed] = rig.plan(tiny(), echo_rows(40), training=training).fixes
    assert {proposed.field.removeprefix("training."): proposed.value} == fix
    plan = rig.plan(tiny(), echo_rows(40), training=training | fix)
    assert plan.steps == 60 and plan.fixes == []
    assert count_steps(plan.spec.training, plan.rows) == 60 and plan.spec.training.epochs != "auto"


def test_the_estimated_time_grows_with_the_work(rig, tiny):
    short, long = (rig.plan(tiny(), training={"max_steps": n}) for n in (10, 100_000))
    added = long.estimated_seconds - short.estimated_seconds
    assert added == pytest.approx(99_990 * short.estimated_step_seconds, rel=0.02)
    whole = rig.plan(tiny(), lora=None)
    online = rig.plan(tiny(), algorithm={"name": "grpo", "graders": ["similarity"]})
    assert 0 < short.estimated_step_seconds < whole.estimated_step_seconds
    assert whole.estimated_step_seconds < online.estimated_step_seconds
