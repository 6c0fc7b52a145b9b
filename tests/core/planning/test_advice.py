"""A plan names the settings that it ignores or that hide rows, and proposes values that help."""

from tests.support.tiny import echo_rows


def test_a_plans_fixes_end_the_warnings_that_propose_them(rig, tiny):
    sections = {
        "training": {"epochs": 3, "max_steps": 20, "warmup_steps": 20, "learning_rate": 0.5},
        "data": {"max_rows": 50},
    }
    fixes = rig.plan(tiny(), echo_rows(80), **sections).fixes
    assert {fix.field: fix.value for fix in fixes} == {
        "training.max_steps": None,
        "training.warmup_steps": 2,
        "training.learning_rate": None,
        "data.max_rows": None,
    }
    for fix in fixes:
        section, name = fix.field.split(".")
        sections[section][name] = fix.value
    plan = rig.plan(tiny(), echo_rows(80), **sections)
    assert (plan.rows.read, plan.fixes) == (80, [])
