"""What LoRA adapts on each family, and what the plan says of it."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from core.errors import TuneryError
from core.planning.modules import list_modules
from tests.support.families.jobs import (
    FEW_ROWS,
    all_tensors,
    as_published,
    finished,
    read_json,
    share_of_update_missed,
)
from tests.support.rig import further

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ATTENTION = {f"self_attn.{name}" for name in SEVEN[:4]}
MLP = {f"mlp.{name}" for name in SEVEN[4:]}
EXPERTS = {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
NEMOTRON = {f"mixer.{name}" for name in [*SEVEN[:4], "in_proj"]} | {
    f"mixer.{kind}.{name}" for kind in ("experts", "shared_experts") for name in SEVEN[5:]
}


def within_layers(plan):
    return {name.partition("layers.")[2].partition(".")[2] for name in plan.lora.modules}


@pytest.mark.parametrize(
    ("name", "adapted", "left_out"),
    [
        ("gemma3", ATTENTION | MLP, {"model.vision_tower", "model.multi_modal_projector"}),
        ("qwen3-moe", ATTENTION | EXPERTS, {"model.layers.*.mlp.gate"}),
        ("gpt-oss-mxfp4", ATTENTION | EXPERTS, {"model.layers.*.mlp.router"}),
        ("nemotron3", NEMOTRON, {"model.layers.*.mixer.gate", "model.layers.*.mixer.out_proj"}),
    ],
)
def test_all_linear_is_the_language_models_layers(rig, published, name, adapted, left_out):
    plan = rig.plan(published(name), FEW_ROWS)
    assert within_layers(plan) == adapted
    assert not any("vision" in module for module in plan.lora.modules)
    assert plan.lora.not_adapted.keys() == left_out | {"lm_head"}


@pytest.mark.parametrize(
    ("lora", "adapted", "rank"),
    [
        ({"targets": SEVEN}, ATTENTION | EXPERTS, 8),
        ({"targets": SEVEN[:4]}, ATTENTION, None),
        ({"targets": SEVEN[:4], "experts": 3}, ATTENTION | EXPERTS, 3),
        ({"targets": ["down_proj"], "r": 1}, {"mlp.experts.down_proj"}, 1),
        ({"experts": 0}, ATTENTION, None),
    ],
    ids=["seven names", "attention", "attention and a rank", "one matrix", "frozen"],
)
@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss-bf16"])
def test_targets_and_the_experts_setting_choose_the_experts(
    rig, published, name, lora, adapted, rank
):
    plan = rig.plan(published(name), FEW_ROWS, lora=lora)
    assert (within_layers(plan), plan.lora.expert_rank) == (adapted, rank)
    assert ("model.layers.*.mlp.experts.down_proj" in plan.lora.not_adapted) == (rank is None)


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("glm4.7-flash", {"experts": 0}),
        ("qwen3.6-moe", {"targets": SEVEN, "experts": 3, "rslora": True}),
        further("qwen3-moe", {"targets": ["down_proj"]}),
        further("gemma3", {"targets": SEVEN, "modules_to_save": ["norm"]}),
    ],
    ids=str,
)
def test_plain_peft_reads_the_same_targets_from_the_export(rig, published, name, lora):
    run = finished(rig, published(name), lora=lora)
    adapted = PeftModel.from_pretrained(as_published(published(name)), run.artifact("adapter"))
    assert {*adapted.targeted_module_names, *adapted.targeted_parameter_names} == {
        *run.plan.lora.modules
    }
    assert share_of_update_missed(run, adapted) < 1e-4
    scales = {round(m.scaling["default"], 6) for m in adapted.modules() if hasattr(m, "lora_A")}
    assert scales == {8.0 if lora.get("rslora") else 2.0}


def test_frozen_experts_stay_in_mxfp4_as_they_were_published(rig, published):
    base = published("gpt-oss-mxfp4")
    merged = finished(rig, base, lora={"experts": 0}).artifact("merged")
    before, after = all_tensors(base), all_tensors(merged)
    assert before.keys() == after.keys()
    assert all(torch.equal(before[k], after[k]) for k in before if before[k].dtype == torch.uint8)
    settings = [
        read_json(folder / "config.json")["quantization_config"] for folder in (base, merged)
    ]
    assert settings[0] == settings[1]


@pytest.mark.parametrize(("field", "value"), [("dropout", 0.1), ("dora", True)])
def test_what_experts_cannot_take_is_named(rig, published, field, value):
    plan = rig.plan(published("qwen3-moe"), FEW_ROWS, lora={field: value})
    assert within_layers(plan) == ATTENTION
    assert any(f"peft cannot apply lora.{field}" in warning for warning in plan.warnings)
    for asked in ({"experts": 4}, {"targets": ["up_proj"]}):
        with pytest.raises(TuneryError, match="experts") as raised:
            rig.plan(published("qwen3-moe"), FEW_ROWS, lora={field: value} | asked)
        assert raised.value.param == f"lora.{field}"


@pytest.mark.parametrize(
    ("name", "lora", "problem"),
    [
        ("qwen3", {"experts": 4}, "no routed experts"),
        ("qwen3.5", {"targets": ["qkv"]}, "part of model.visual"),
        ("nemotron3", {"targets": ["out_proj"]}, "out_proj"),
        ("qwen3-moe", {"targets": ["up_proj"], "experts": 0}, "only experts"),
    ],
    ids=str,
)
def test_a_target_that_would_never_train_is_refused(rig, published, name, lora, problem):
    with pytest.raises(TuneryError, match=problem) as raised:
        rig.plan(published(name), FEW_ROWS, lora=lora)
    assert raised.value.param.startswith("lora.")


def test_the_list_of_modules_offers_the_experts_and_accounts_for_the_towers(rig, published):
    listed = list_modules(rig.plan_task(published("qwen3.6-moe")))
    kinds = {group.name: group.kind for group in listed.modules}
    assert (kinds["experts.down_proj"], kinds["model.visual"]) == ("linear", "other")
    assert sum(group.parameters for group in listed.modules) == listed.parameters


def test_an_adapter_whose_alpha_is_zero_is_refused_by_name(rig, tiny):
    folder = rig.folder / "adapter"
    model = as_published(tiny())
    get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", lora_alpha=0)).save_pretrained(folder)
    with pytest.raises(TuneryError, match="lora_alpha = 0") as raised:
        rig.plan(folder)
    assert (raised.value.code, raised.value.param) == ("unsupported_model", "model")
