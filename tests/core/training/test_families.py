"""Jobs on each family, with the exports held against the base's own files and plain peft."""

import re

import pytest
import torch
from peft import PeftModel

from tests.support.families.checkpoints import FAMILIES
from tests.support.families.jobs import (
    all_tensors,
    as_published,
    chat,
    finished,
    read_json,
    share_of_update_missed,
)
from tests.support.rig import assert_same_weights, further
from tests.support.tiny import echo_rows, pair_rows

QUICK = {"llama3.1", "qwen3.6-moe", "gemma4-e2b", "gpt-oss-mxfp4", "glm4.7-flash", "nemotron3"}
SCALES = re.compile(r"_scale_inv$|activation_scale$|_scales$")
NEVER_TRAINED = re.compile(r"vision|visual|audio|projector|^mtp\.|router|\.gate\.|expert_gate")


def without_dtypes(config):
    return {
        name: without_dtypes(value) if isinstance(value, dict) else value
        for name, value in config.items()
        if name not in ("dtype", "torch_dtype", "quantization_config")
    }


def assert_is_the_base_with_new_values(base, merged):
    before, after = all_tensors(base), all_tensors(merged)
    assert after.keys() == {k.removesuffix("_blocks") for k in before if not SCALES.search(k)}
    for name in filter(NEVER_TRAINED.search, after):
        assert torch.equal(after[name].float(), before[name].float()), name
    config = read_json(merged / "config.json")
    assert without_dtypes(config) == without_dtypes(read_json(base / "config.json"))
    assert "quantization_config" not in config
    for path in base.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            assert (merged / path.name).read_bytes() == path.read_bytes(), path.name


@pytest.mark.parametrize("name", [name if name in QUICK else further(name) for name in FAMILIES])
def test_a_default_job_exports_the_published_model_and_chats(rig, published, name):
    base = published(name)
    run = finished(rig, base)
    assert all(check.conclusive for check in run.report.checks)
    assert_is_the_base_with_new_values(base, run.artifact("merged"))
    assert share_of_update_missed(run, as_published(run.artifact("merged"))) < 1e-4
    adapted = PeftModel.from_pretrained(as_published(base), run.artifact("adapter"))
    assert share_of_update_missed(run, adapted) < 1e-4
    for key, weight in adapted.named_parameters():
        assert "lora_B" not in key or weight.any(), f"{key} did not train"
    answer = chat(rig, run)
    assert answer and answer == pytest.approx(chat(rig, run.artifact("merged")), abs=1e-4)
    assert answer != pytest.approx(chat(rig, base), abs=1e-4)


GRPO = {"name": "grpo", "group_size": 4, "max_new_tokens": 6}
GRPO["graders"] = [{"type": "regex", "pattern": r"[a-r]\W*$", "include_thinking": True}]
METHODS = {
    "qlora": ({"quantization": "nf4"}, echo_rows(8)),
    "full": ({"lora": None}, echo_rows(8)),
    "dpo": ({"algorithm": "dpo"}, pair_rows(8)),
    "grpo": ({"algorithm": GRPO}, [{"prompt": row["prompt"]} for row in echo_rows(8)]),
}
# A hybrid, a mixture of experts, a multimodal wrapper, and one that is all three.
KINDS = ("nemotron3", "gpt-oss-mxfp4", "gemma4-e2b", "qwen3.6-moe")


@pytest.mark.parametrize("name", [*map(further, KINDS[:3]), KINDS[3]])
@pytest.mark.parametrize("method", METHODS)
def test_other_methods_train_each_kind_of_model(rig, published, name, method):
    spec, rows = METHODS[method]
    run = finished(rig, published(name), rows, **spec)
    assert share_of_update_missed(run, as_published(run.artifact("merged"))) < 1e-4
    if method in ("dpo", "grpo"):
        assert_is_the_base_with_new_values(published(name), run.artifact("merged"))
    else:
        before, after = all_tensors(published(name)), all_tensors(run.artifact("merged"))
        for key in (key for key in before if re.search("vision|visual|audio|^mtp", key)):
            assert torch.equal(after[key].float(), before[key].float()), key


@pytest.mark.parametrize("spec", [{"quantization": "nf4"}, further({"lora": None})], ids=str)
def test_a_paused_job_ends_with_the_same_weights(rig, published, spec):
    training = {"max_steps": 3, "batch_size": 2, "activation_checkpointing": True}
    whole, paused = (
        rig.prepare(published("qwen3.6-moe"), training=training, data={"eval_fraction": 0}, **spec)
        for _ in range(2)
    )
    resumed = paused.train(stop_after=2).resumed().train()
    assert_same_weights(whole.train().weights, resumed.weights)


@pytest.mark.parametrize("name", ["gemma4-e2b", further("qwen3.5"), further("ministral3-fp8")])
def test_added_tokens_reach_a_wrappers_export(rig, published, name):
    added = [f"<new{number}>" for number in range(200)]  # more than the embedding has room for
    rows = [row | {"completion": "<new199> bird"} for row in echo_rows(4)]
    run = finished(rig, published(name), rows, special_tokens={"additional": added})
    merged = as_published(run.artifact("merged"))
    assert len(merged.get_input_embeddings().weight) == run.plan.vocabulary.embedding_rows > 512
    assert share_of_update_missed(run, merged) < 1e-4


@pytest.mark.parametrize("name", ["qwen3.5", further("gemma3"), further("gpt-oss-mxfp4")])
def test_a_reward_model_can_be_made_of_it(rig, published, name):
    run = finished(rig, published(name), pair_rows(8), algorithm="reward")
    merged = as_published(run.artifact("merged"))
    assert type(merged).__name__.endswith("ForSequenceClassification")
    assert share_of_update_missed(run, merged) < 1e-4
