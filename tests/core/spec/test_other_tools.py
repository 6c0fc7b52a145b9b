"""The errors for the settings of Axolotl and LLaMA-Factory."""

import pytest
from pydantic import ValidationError

from core.spec.chat import ChatRequest
from core.spec.job import JobSpec
from core.spec.other_tools import EQUIVALENTS, TOOLS

SPEC = {"model": "a/b", "data": {"train": "file-1"}}
KEYS = [
    key
    for each in EQUIVALENTS
    for key in f"{each.axolotl} {each.llama_factory} {each.both}".split()
]


def refusal(spec, model=JobSpec):
    with pytest.raises(ValidationError) as refused:
        model.model_validate(spec)
    return refused.value.errors()[0]


def test_each_key_is_listed_once_and_each_equivalent_is_a_real_field():
    assert len(KEYS) == len(set(KEYS))
    schema = JobSpec.model_json_schema()

    def fields_under(part):
        if "$ref" in part:
            return schema["$defs"][part["$ref"].rpartition("/")[2]]["properties"].keys()
        members = part.get("anyOf", []) + part.get("oneOf", [])
        return {name for member in members for name in fields_under(member)}

    for field in filter(None, (each.field for each in EQUIVALENTS)):
        section, _, name = field.partition(".")
        assert not name or name in fields_under(schema["properties"][section]), field
        assert section in schema["properties"], field


def test_every_key_gets_its_advice_and_proposes_no_fix_that_would_keep_the_key():
    for each in EQUIVALENTS:
        for tool in TOOLS:
            for key in set(each.keys(tool)) - {"base_model"}:
                error = refusal(SPEC | {key: 1})
                assert (error["type"], error["ctx"]["field"]) == ("unknown_field", key)
                assert tool in error["msg"] and each.advice in error["msg"]
                assert not error["ctx"].get("fixes")


@pytest.mark.parametrize(
    ("section", "ours"),
    [
        ({"lora": {"lora_rank": 8}}, "lora.r"),
        ({"training": {"num_epochs": 3}}, "training.epochs"),
        ({"training": {"lora_alpha": 3}}, "lora.alpha"),
        ({"data": {"datasets": []}}, "data.train"),
        ({"algorithm": {"name": "dpo", "pref_beta": 0.1}}, "algorithm.beta"),
        ({"quantization": {"method": "nf4", "load_in_4bit": True}}, "quantization"),
        ({"special_tokens": {"pad_token": "<pad>"}}, "special_tokens"),
    ],
)
def test_a_key_inside_a_section_gets_the_same_advice(section, ours):
    assert f"Use `{ours}`." in refusal(SPEC | section)["msg"]


def test_a_pasted_config_is_translated_in_one_error():
    config = {"base_model": "a/b", "sequence_len": 8, "lora_r": 8, "output_dir": "x", "tf32": True}
    assert refusal(config)["msg"] == (
        "Unknown field. It is a setting of Axolotl. Use `training.max_length`. Leave out "
        "output_dir. For lora_r, use `lora.r`. For base_model, use `model`."
    )
    assert len(refusal(dict.fromkeys(KEYS, 1))["msg"]) < 2000


def test_axolotls_base_model_is_explained_only_where_model_is_missing():
    assert "Axolotl" in refusal({"base_model": "a/b", "data": SPEC["data"]})["msg"]
    assert "base_model" not in refusal(SPEC | {"base_model": "a/c", "lora_r": 8})["msg"]


def test_other_requests_are_not_taken_for_training_configs():
    chat = {"model": "a/b", "messages": [{"role": "user", "content": "Hi"}], "template": "x"}
    assert "LLaMA-Factory" not in refusal(chat, ChatRequest)["msg"]
