"""The spec's fields for GGUF, and what the plan refuses before any training."""

import json
import shutil
from importlib import import_module
from typing import get_args

import pytest
from pydantic import ValidationError

from core.errors import TuneryError
from core.export.llama_cpp.converter import link_model
from core.spec.gguf import GGUF_BITS, GgufQuantization
from core.spec.job import JobSpec
from tests.support.llama_cpp import with_llama_cpp
from tests.support.tiny import pair_rows


def refusal(rig, model, rows=None, **spec):
    with pytest.raises(TuneryError) as raised:
        rig.plan(model, rows, exports=["adapter", "gguf"], **spec)
    assert raised.value.param == "exports"
    return raised.value


def test_a_type_is_read_in_any_case_and_needs_the_export():
    spec = {"model": "m", "data": {"train": "file-1"}, "gguf_quantization": "bf16"}
    assert JobSpec(**spec).gguf_type == "BF16"
    assert set(get_args(get_args(GgufQuantization)[0])) == set(GGUF_BITS)
    with pytest.raises(ValidationError, match=r'"exports": \["merged", "gguf"\]'):
        JobSpec(**spec, exports=["merged"])
    with pytest.raises(ValidationError, match="Q4_K_M"):
        JobSpec(**spec | {"gguf_quantization": "Q4"})


def test_without_llama_cpp_the_plan_names_the_command(rig, tiny, tmp_path):
    rig.access.llama_cpp = tmp_path / "llama.cpp"
    error = refusal(rig, tiny())
    assert error.code == "llama_cpp_missing" and "tunery setup llama.cpp" in error.message


def test_a_reward_model_is_refused(rig, tiny):
    assert "writes text" in refusal(rig, tiny(), pair_rows(), algorithm="reward").message


def test_a_tokenizer_that_the_converter_does_not_know_is_refused(rig, tiny):
    error = refusal(with_llama_cpp(rig), tiny())
    assert "pre-tokenizer was not recognized" in error.message
    assert [(fix.field, fix.value) for fix in error.fixes] == [("exports", ["adapter"])]


def test_an_architecture_that_llama_cpp_lacks_is_refused(gguf_rig, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "helium")
    config = json.loads((model / "config.json").read_text())
    config |= {"architectures": ["HeliumForCausalLM"], "model_type": "helium"}
    (model / "config.json").write_text(json.dumps(config))
    assert "HeliumForCausalLM" in refusal(gguf_rig, model).message


def test_rows_that_llama_cpp_would_tokenise_differently_are_refused(
    gguf_rig, published, monkeypatch
):
    converter = import_module("conversion.base").TextModel
    monkeypatch.setattr(converter, "get_vocab_base_pre", lambda *_: "gpt-2")  # not Qwen's rule
    error = refusal(gguf_rig, published("qwen3"))
    assert "tokenises the row at line 1 differently" in error.message


def test_the_converter_gets_no_code_that_the_operator_has_not_allowed(tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "model")
    (model / "tokenization.py").touch()
    config = model / "tokenizer_config.json"
    config.write_text(json.dumps({"auto_map": {"AutoTokenizer": ["tokenization.Own", None]}}))
    for is_allowed in (False, True):
        linked = tmp_path / str(is_allowed)
        link_model(model, linked, "{{ messages }}", remote_code=is_allowed)
        assert (linked / "tokenization.py").exists() == is_allowed
        assert ("auto_map" in (linked / config.name).read_text()) == is_allowed
