"""The list of the models and the data sources that a spec reads."""

from core.spec import inputs
from core.spec.inputs import Frozen, Role, inputs_of
from core.spec.job import JobSpec
from core.store import references


def scored_by(model):
    return ["exact", {"type": "reward_model", "model": model}]


def test_a_spec_and_its_stored_json_list_the_same_inputs():
    objective = {"name": "grpo", "graders": scored_by("job-3")}
    spec = JobSpec.model_validate(
        {
            "model": "a/b",
            "algorithm": {"name": "evaluate", "baseline": "ckpt-2", "objective": objective},
            "data": {"eval": "file-1"},
            "evaluation": {"graders": scored_by("a/c")},
        }
    )
    for form in (spec, spec.as_submitted()):
        found = [*inputs_of(form, "model"), *inputs_of(form, "data")]
        assert [(each.role.name, each.param, each.value) for each in found] == [
            ("starting model", "model", "a/b"),
            ("baseline", "algorithm.baseline", "ckpt-2"),
            ("reward model", "algorithm.objective.graders.1.model", "job-3"),
            ("reward model", "evaluation.graders.1.model", "a/c"),
            ("held-out data", "data.eval", "file-1"),
        ]


def test_one_more_role_is_enough_for_the_store_to_check_its_ids(monkeypatch):
    teacher = Role("teacher", "model", ("algorithm.teacher",), Frozen("training", "tokens", "x"))
    mix = Role("mixed-in data", "data", ("data.mix.*.source",))
    monkeypatch.setattr(inputs, "ROLES", [*inputs.ROLES, teacher, mix])
    spec = {
        "model": "a/b",
        "algorithm": {"teacher": "job-1"},
        "data": {"train": {"hub": "a/d"}, "mix": [{"source": "file-2"}]},
    }
    assert references.model_ids(spec) == {"algorithm.teacher": "job-1"}
    assert references.file_ids(spec) == {"data.mix.0.source": "file-2"}
