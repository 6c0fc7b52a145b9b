"""The default learning rate, and what a spec's own rate and multiplier do to it."""

import pytest

from core.planning.learning_rate import default_learning_rate
from core.spec.job import JobSpec
from tests.support.tiny import echo_rows

GRPO = {"name": "grpo", "graders": ["exact"]}


def default(width=4096, steps=1000, batch_size=8, **fields):
    fields |= {"model": "a/b", "data": {"train": {"sample": "tickets"}}}
    spec = JobSpec.model_validate(fields | {"training": {"batch_size": batch_size}})
    return default_learning_rate(spec, width=width, steps=steps)


@pytest.mark.parametrize(
    ("job", "lowest", "highest"),
    [
        # tinker-cookbook's rates for Llama 3.1 8B and for Qwen3 8B, at its batch of 128.
        ({"batch_size": 128}, 2.8e-4, 4.8e-4),
        ({"batch_size": 128, "lora": None}, 2.8e-5, 4.8e-5),
        # TRL's "LoRA Without Regret": 2e-4 for SFT, and 1e-5 to 5e-5 or 1e-6 for GRPO.
        ({"batch_size": 4, "lora": {"r": 256, "alpha": 16}}, 1e-4, 4e-4),
        ({"algorithm": GRPO, "lora": {"r": 1, "alpha": 32}}, 1e-5, 5e-5),
        ({"algorithm": GRPO, "lora": None}, 5e-7, 2e-6),
    ],
)
def test_the_rate_of_an_8b_model_agrees_with_published_ones(job, lowest, highest):
    assert lowest <= default(**job) <= highest


def test_the_rate_follows_the_width_alpha_batch_and_steps():
    assert default(width=576) > default(width=960) > default() > default(width=8192)
    assert default(lora={"alpha": 8}) > default() > default(lora={"alpha": 128})
    assert default(batch_size=1) < default() < default(batch_size=64)
    assert default(steps=20) > default(steps=200) > default() == default(steps=10**9)
    assert default(steps=75, algorithm="dpo") == 2 * default(algorithm="dpo")
    assert default(lora={"rslora": True}) == default(lora={"alpha": 128})


def test_no_extreme_gives_a_rate_that_wrecks_a_model_or_teaches_nothing():
    high = {"width": 8, "steps": 1, "batch_size": 65_536}
    assert default(**high, lora={"alpha": 1e-9}) <= 5e-3
    assert default(**high, lora=None) <= 5e-4
    assert default(**high, lora={"modules_to_save": ["lm_head"]}) <= 5e-4
    assert default(width=10**6, steps=10**9, batch_size=1, lora={"alpha": 1e9}) > 1e-6


def test_a_plan_takes_the_default_only_where_the_spec_gives_no_rate(rig, tiny):
    def planned(**training):
        return rig.plan(tiny(), training={"max_steps": 500} | training)

    plan = planned()
    expected = default(width=64, steps=500)
    assert plan.spec.training.learning_rate == plan.default_learning_rate == expected
    assert planned(learning_rate=1.234e-4).spec.training.learning_rate == 1.234e-4
    assert planned(learning_rate_multiplier=2).spec.training.learning_rate == 2 * expected
    fixed = planned(learning_rate_multiplier=2, adapt_learning_rate=False)
    assert fixed.spec.training.learning_rate == 4e-4


def test_a_multiplier_that_was_meant_for_the_fixed_rate_is_held_back_with_a_warning(rig, tiny):
    plan = rig.plan(tiny(), training={"max_steps": 20, "learning_rate_multiplier": 20})
    [fix] = plan.fixes
    assert plan.spec.training.learning_rate == 1e-2 and "held at 0.01" in str(plan.warnings)
    assert (fix.field, fix.value) == ("training.learning_rate_multiplier", 1)


def test_a_child_gets_the_rate_for_the_adapter_that_it_inherits(rig, tiny):
    parent = rig.prepare(tiny(), lora={"alpha": 512})
    child = rig.plan("job-" + "0" * 24, echo_rows(), parent=parent.as_pending())
    assert child.spec.training.learning_rate == default(64, child.steps, lora={"alpha": 512})
