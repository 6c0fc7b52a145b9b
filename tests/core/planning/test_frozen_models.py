"""Models that a job loads but does not train."""

import pytest
from safetensors.torch import load_file

from core.errors import TuneryError
from core.planning.frozen_models import as_plan_fields, find_frozen_models, weight_bytes
from core.protocol.tasks import Access, PlanTask
from core.spec import inputs
from core.spec.inputs import Frozen, Role


def test_one_more_role_is_enough_to_resolve_and_size_a_model(monkeypatch, tiny):
    critic = Role("critic", "model", ("algorithm.critic",), Frozen("training", "tokens", "own"))
    monkeypatch.setattr(inputs, "ROLES", [*inputs.ROLES, critic])
    folder = tiny("llama")
    task = PlanTask(spec={}, devices=[], free_disk_bytes=0, access=Access(model_roots=[folder]))
    spec = {"algorithm": {"critic": str(folder)}}

    found = find_frozen_models(spec, task, "training")
    assert as_plan_fields(found)["own"]["critic"].base.name == str(folder)
    stored = sum(weight.numel() for weight in load_file(folder / "model.safetensors").values())
    assert weight_bytes(found, "float32") == 4 * stored
    assert find_frozen_models(spec, task, "report") == []
    with pytest.raises(TuneryError, match="In the critic: ") as refused:
        find_frozen_models({"algorithm": {"critic": str(folder / "none")}}, task, "training")
    assert refused.value.param == "algorithm.critic"
