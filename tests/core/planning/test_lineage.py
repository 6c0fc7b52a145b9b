import json

import pytest
import torch
from peft import IA3Config, LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from core.errors import TuneryError
from core.protocol.tasks import Parent
from tests.support.rig import tensors
from tests.support.tiny import make_model, make_tokenizer, pair_rows

SMALL = {"r": 4, "alpha": 8}


def assert_starts_where_parent_ended(child, parent):
    assert child.report.held_out.before == pytest.approx(parent.report.held_out.after, abs=1e-5)
    assert child.report.held_out.after < child.report.held_out.before


def foreign_adapter(folder, base, config=None, *, resize=0, **saving):
    """An adapter made with plain peft."""
    model = AutoModelForCausalLM.from_pretrained(base)
    if resize:
        model.resize_token_embeddings(model.config.vocab_size + resize, mean_resizing=False)
    config = config or LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(model, config)
    model.save_pretrained(folder, **saving)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {"lora": SMALL, "chat_template": "chatml", "config_overrides": {"rms_norm_eps": 0.01}},
        {"lora": SMALL, "quantization": "nf4"},
        {"lora": None},
    ],
    ids=["lora", "qlora", "full"],
)
def test_a_child_inherits_its_parents_settings_and_trains_on(rig, tiny, settings):
    parent = rig.run(tiny(), **settings)
    child = rig.run("job-1", parent=parent.as_parent())
    assert (child.plan.spec.lora, child.plan.spec.quantization) == (
        parent.plan.spec.lora,
        parent.plan.spec.quantization,
    )
    assert_starts_where_parent_ended(child, parent)


@pytest.mark.parametrize("has_merge", [True, False], ids=["its export", "merged anew"])
@pytest.mark.parametrize("lora", [{"r": 8}, None], ids=["other LoRA", "full"])
def test_other_settings_start_from_the_parents_merge_unquantised(rig, tiny, has_merge, lora):
    parent = rig.run(tiny(), lora=SMALL, quantization="nf4")
    child = rig.run("job-1", parent=parent.as_parent(merged=has_merge), lora=lora)
    assert child.plan.spec.quantization is None
    assert any("not quantised" in warning for warning in child.plan.warnings)
    assert_starts_where_parent_ended(child, parent)
    if lora:
        config = json.loads((child.artifact("adapter") / "adapter_config.json").read_text())
        base = parent.artifact("merged") if has_merge else child.task.job_folder / "artifacts/base"
        assert config["base_model_name_or_path"] == str(base)


def test_a_qlora_merge_is_never_quantised_again(rig, tiny):
    parent = rig.run(tiny(), quantization="nf4")
    for model, spec in [
        ("job-1", {"parent": parent.as_parent(), "lora": {"r": 2}}),
        (parent.artifact("merged"), {}),
    ]:
        with pytest.raises(TuneryError, match="erases what the adapter learnt"):
            rig.plan(model, quantization="nf4", **spec)


def test_a_checkpoint_can_be_started_from_and_merged(rig, tiny):
    parent = rig.run(tiny(), quantization="nf4", training={"checkpoint_every": 2, "eval_every": 2})
    checkpoint = Parent(id="ckpt-1", weights=parent.checkpoints[0])
    at_step_2 = next(u.loss for u in parent.updates if u.kind == "held_out" and u.step == 2)
    assert rig.run("ckpt-1", parent=checkpoint).report.held_out.before == pytest.approx(at_step_2)

    merge = rig.run("ckpt-1", parent=checkpoint, algorithm="merge")
    assert merge.plan.steps == 0 and merge.report.verdict == "not_shown"
    assert rig.run(merge.artifact("merged")).report.held_out.before == pytest.approx(at_step_2)


@pytest.mark.parametrize("options", [{}, {"safe_serialization": False}, {"resize": 8}], ids=str)
def test_an_adapter_made_elsewhere_merges_and_trains_on(rig, tiny, options):
    model = foreign_adapter(rig.folder / "adapter", tiny(), **options)
    merge = rig.run(rig.folder / "adapter", algorithm="merge")
    ids = torch.tensor([[0, 40, 41, 42]])
    merged = AutoModelForCausalLM.from_pretrained(merge.artifact("merged"))
    torch.testing.assert_close(merged(ids).logits, model(ids).logits, atol=1e-4, rtol=0)

    child = rig.run(rig.folder / "adapter")
    assert (child.plan.spec.lora.r, child.plan.spec.lora.targets) == (2, ["q_proj", "v_proj"])
    from_merge = rig.run(merge.artifact("merged")).report.held_out.before
    assert child.report.held_out.before == pytest.approx(from_merge, abs=1e-5)


def test_a_base_that_exists_only_elsewhere_can_be_given(rig, tiny):
    folder = rig.folder / "adapter"
    foreign_adapter(folder, tiny())
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = "/content/drive/model"
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with pytest.raises(TuneryError, match="TUNERY_MODEL_ROOTS.*give the base as `base_model`"):
        rig.plan(folder)
    assert rig.plan(folder, base_model=str(tiny())).start.base.name == str(tiny())


@pytest.mark.parametrize(
    ("base", "problem"),
    [
        ({"hidden_size": 32}, r"is \[2, 64\], not \[2, 32\]"),
        ({"num_hidden_layers": 3}, "it lacks .*layers.2"),
        ({"num_hidden_layers": 1}, "has no place for .*layers.1"),
        ({"family": "phi3"}, "not found"),
    ],
)
def test_an_adapter_for_another_base_fails_the_plan(rig, tiny, base, problem):
    foreign_adapter(rig.folder / "adapter", tiny())
    other = make_model(rig.folder / "other", **base)
    with pytest.raises(TuneryError, match=f"does not fit its base.*{problem}"):
        rig.plan(rig.folder / "adapter", base_model=str(other))


def test_a_damaged_or_unsupported_adapter_fails_with_its_cause(rig, tiny):
    folder = rig.folder / "adapter"
    foreign_adapter(folder, tiny())
    diverged = {name: tensor * torch.nan for name, tensor in tensors(folder).items()}
    save_file(diverged, folder / "adapter_model.safetensors")
    with pytest.raises(TuneryError, match="NaN"):
        rig.run(folder, algorithm="merge")
    (folder / "adapter_model.safetensors").write_bytes(b"torn")
    with pytest.raises(TuneryError, match="cannot be read"):
        rig.plan(folder)
    (folder / "adapter_model.safetensors").unlink()
    with pytest.raises(TuneryError, match="lacks the weights file adapter_model.safetensors"):
        rig.plan(folder)
    foreign_adapter(folder, tiny(), IA3Config())
    with pytest.raises(TuneryError, match="only LoRA"):
        rig.plan(folder)


def test_only_an_adapter_can_be_merged_and_it_takes_no_new_tokens(rig, tiny):
    with pytest.raises(TuneryError, match="nothing to merge"):
        rig.plan(tiny(), algorithm="merge")
    foreign_adapter(rig.folder / "adapter", tiny())
    make_tokenizer().save_pretrained(rig.folder / "adapter")
    with pytest.raises(TuneryError, match="cannot learn new tokens"):
        rig.plan(rig.folder / "adapter", chat_template="chatml")


def test_an_adapter_on_the_output_head_is_merged_rather_than_trained_on(rig, tiny):
    config = LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    foreign_adapter(rig.folder / "adapter", tiny(), config)
    with pytest.raises(TuneryError, match="targets the output head"):
        rig.plan(rig.folder / "adapter")
    assert rig.run(rig.folder / "adapter", lora=SMALL).report.checks[1].conclusive


@pytest.mark.parametrize(
    "parent_settings, child_settings",
    [
        ({"lora": SMALL, "quantization": "nf4", "chat_template": "chatml"}, {"algorithm": "dpo"}),
        ({"lora": SMALL, "quantization": "nf4"}, {"algorithm": "reward"}),
        ({"lora": None, "special_tokens": {"additional": ["<new>"]}}, {"algorithm": "kto"}),
        ({}, {"algorithm": "merge"}),
    ],
    ids=["trains on", "new head", "full", "merge"],
)
def test_a_plan_on_an_unfinished_parent_foresees_the_real_one(
    rig, tiny, parent_settings, child_settings
):
    parent = rig.run(tiny(), **parent_settings)
    early, real = (
        rig.plan("job-1", pair_rows(), parent=given, **child_settings)
        for given in (parent.as_pending(), parent.as_parent())
    )
    assert early.start.is_provisional and not real.start.is_provisional
    for field in ("preview", "rows", "tokens", "steps"):
        assert getattr(early, field) == getattr(real, field)
    # It cannot yet see the rows of the head that the parent's adapter trains.
    assert early.memory_bytes == pytest.approx(real.memory_bytes, rel=0.02)
    assert (early.spec.lora, early.spec.quantization) == (real.spec.lora, real.spec.quantization)


def test_a_child_that_could_never_start_is_refused_before_its_parent_finishes(rig, tiny):
    parent = rig.prepare(tiny(), quantization="nf4").as_pending()
    for settings, words in [
        ({"lora": {"r": 2}, "quantization": "nf4"}, "erases what the adapter learnt"),
        ({"lora": {"targets": ["qkv_proj"]}}, "matches no module"),
        ({"algorithm": "dpo"}, "dpo needs pairs"),
    ]:
        with pytest.raises(TuneryError, match=words):
            rig.plan("job-1", parent=parent, **settings)


def test_settings_inherited_from_an_adapter_with_a_pattern_are_not_refused(rig, tiny):
    folder = rig.folder / "foreign"
    foreign_adapter(folder, tiny(), LoraConfig(r=2, target_modules=".*[qv]_proj"))
    parent = rig.prepare(folder).as_pending()
    assert len(rig.plan("job-1", pair_rows(), parent=parent, algorithm="dpo").lora.modules) == 4
    assert rig.plan(folder, pair_rows(), algorithm="reward").spec.lora.targets == "all-linear"


def test_a_chain_that_did_not_record_its_base_cannot_use_it_as_the_reference(rig, tiny):
    parent = rig.run(tiny(), lora=None)
    record = parent.artifact("merged") / "tunery.json"
    record.write_text(json.dumps({"job_id": "job-1", "step": 4, "full_weights": True}))
    spec = {"parent": parent.as_parent(), "training": {"max_steps": 1}}
    with pytest.raises(TuneryError, match="does not record its first model"):
        rig.plan("job-1", pair_rows(), algorithm={"name": "dpo", "reference": "base"}, **spec)
    card = rig.run("job-1", pair_rows(), algorithm="dpo", **spec).artifact("merged") / "README.md"
    assert "| Lineage | … → job-1 (sft, step 4) → this job (dpo) |" in card.read_text()
