"""The export of a whole model: its shards, its config, and the check that holds it to the base."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from core.errors import TuneryError
from core.models.writing.configs import edit_json
from tests.support.families.jobs import (
    FEW_ROWS,
    SHORT,
    all_tensors,
    as_published,
    finished,
    read_json,
    share_of_update_missed,
)
from tests.support.tiny import make_model, make_tokenizer


def test_shards_keep_their_names_also_where_a_layers_experts_span_several(rig, tiny):
    base = rig.folder / "sharded"
    AutoModelForCausalLM.from_pretrained(tiny("moe")).save_pretrained(base, max_shard_size="60KB")
    make_tokenizer().save_pretrained(base)
    run = finished(rig, base)
    index = "model.safetensors.index.json"
    places = read_json(run.artifact("merged") / index)["weight_map"]
    assert places == read_json(base / index)["weight_map"] and len(set(places.values())) > 5
    assert share_of_update_missed(run, as_published(run.artifact("merged"))) < 1e-4


def test_a_shard_that_grows_too_large_is_split(rig, tiny, monkeypatch):
    monkeypatch.setattr("core.models.writing.weights.MAX_SHARD_BYTES", 100_000)
    merged = finished(rig, tiny()).artifact("merged")
    sizes = [sum(t.nbytes for t in load_file(p).values()) for p in merged.glob("*.safetensors")]
    assert len(sizes) > 3 and max(sizes) <= 100_000


def test_a_base_in_pytorchs_own_format_is_exported_as_safetensors(rig):
    base = make_model(rig.folder / "old", "qwen")
    weights = AutoModelForCausalLM.from_pretrained(base).state_dict()  # with the tied head
    torch.save(weights, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    (base / "tokenizer.model").write_bytes(b"for other programs")
    merged = finished(rig, base, lora={"modules_to_save": ["lm_head"]}).artifact("merged")
    assert all_tensors(merged).keys() == weights.keys() and not [*merged.glob("*.bin")]
    assert (merged / "tokenizer.model").read_bytes() == b"for other programs"


def test_an_override_is_written_in_the_form_that_the_base_uses(rig, published):
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 2e6}
    overrides = {"rope_parameters": rope, "rms_norm_eps": 0.01}
    base = published("qwen2.5")
    merged = finished(rig, base, config_overrides=overrides).artifact("merged")
    assert read_json(merged / "config.json") == read_json(base / "config.json") | {
        "rope_theta": 2e6,
        "rope_scaling": {"rope_type": "linear", "factor": 2.0},
        "rms_norm_eps": 0.01,
        "torch_dtype": "float32",
    }
    assert AutoConfig.from_pretrained(merged).rope_parameters == rope


def test_an_override_reaches_the_language_model_inside_a_wrapper(rig, published):
    overrides = {"text_config": {"rms_norm_eps": 0.01}}
    run = finished(rig, published("gemma4-31b"), config_overrides=overrides)
    text = read_json(run.artifact("merged") / "config.json")["text_config"]
    assert (text["rms_norm_eps"], text["global_head_dim"]) == (0.01, 32)


def test_a_new_template_and_new_tokens_replace_the_old_in_every_file(rig):
    base = make_model(rig.folder / "base")
    old = {"chat_template": (base / "chat_template.jinja").read_text()}
    edit_json(base / "tokenizer_config.json", lambda fields: fields.update(old))
    (base / "chat_template.json").write_text('{"chat_template": "old"}')
    (base / "special_tokens_map.json").write_text('{"eos_token": "</s>"}')
    run = finished(rig, base, chat_template="chatml", special_tokens={"eos": "<|im_end|>"})
    merged = run.artifact("merged")
    tokenizer = AutoTokenizer.from_pretrained(merged)
    assert "<|im_start|>" in tokenizer.chat_template and tokenizer.eos_token == "<|im_end|>"
    assert read_json(merged / "chat_template.json")["chat_template"] == tokenizer.chat_template
    assert read_json(merged / "special_tokens_map.json")["eos_token"] == "<|im_end|>"


def drop_prediction_head(merged):
    tensors = {k: t.clone() for k, t in all_tensors(merged).items() if not k.startswith("mtp.")}
    save_file(tensors, merged / "model.safetensors")


def set_in_config(**changes):
    return lambda merged: edit_json(merged / "config.json", lambda config: config.update(changes))


def test_the_check_finds_each_way_in_which_a_merge_is_not_its_base(rig, published):
    options = {"training": SHORT, "data": {"eval_fraction": 0}, "exports": ["merged"]}
    run = rig.prepare(published("qwen3.5"), FEW_ROWS, **options).train().export()
    merged, whole = run.artifact("merged"), rig.folder / "whole"
    shutil.copytree(merged, whole)
    for damage, found in [
        (drop_prediction_head, "lacks .* of the base's tensors, such as mtp"),
        (lambda folder: (folder / "preprocessor_config.json").unlink(), "preprocessor_config"),
        (set_in_config(architectures=["Qwen3_5ForCausalLM"]), "architectures"),
        (set_in_config(image_token_id=3), "image_token_id = 3"),
    ]:
        damage(merged)
        with pytest.raises(TuneryError, match=found) as raised:
            run.check()
        assert raised.value.code == "export_check_failed"
        shutil.copytree(whole, merged, dirs_exist_ok=True)
    run.check()


@pytest.mark.parametrize("name", ["qwen3.6-moe", "gemma3"])
def test_a_merge_too_large_for_the_box_is_checked_from_the_disk(rig, published, monkeypatch, name):
    monkeypatch.setattr("core.export.merged._fits_the_box", lambda plan: False)
    run = finished(rig, published(name), exports=["merged"])
    [check] = run.report.checks
    assert check.conclusive and check.kl_export < 1e-9
    assert [path.name for path in run.task.exports.iterdir()] == ["merged"]
