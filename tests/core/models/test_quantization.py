"""Checkpoints that come in MXFP4 or FP8, and experts in 4 bits."""

import re

import pytest
import torch
from bitsandbytes.nn.parametrize import replace_parameter_4bit
from safetensors.torch import load_file, save_file

from core.errors import TuneryError
from core.models import sources
from core.models.loading import load_base
from core.models.writing.configs import edit_json
from core.spec.weights import FourBit
from tests.support.families.jobs import (
    FEW_ROWS,
    SHORT,
    as_published,
    finished,
    share_of_update_missed,
)
from tests.support.rig import assert_same_weights, further
from tests.support.tiny import make_model

IDS = torch.arange(40)[None]


def load(folder, quantization=None):
    options = {"dtype": "float32", "device": "cpu", "attention": "eager"}
    return load_base(sources.local(folder), quantization=quantization, **options)


@pytest.mark.parametrize("name", ["gpt-oss-mxfp4", "ministral3-fp8"])
def test_a_quantised_checkpoint_loads_as_transformers_dequantises_it(published, name):
    ours, theirs = load(published(name)), as_published(published(name))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def in_fp8_blocks(folder, size):
    """Quantises the layers in place, and returns the values that the files then stand for."""
    weights, values = load_file(folder / "model.safetensors"), {}
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        rows, columns = (-(-length // size) for length in weights[key].shape)
        scales = torch.rand(rows, columns) + 0.5
        codes = weights[key].to(torch.float8_e4m3fn)
        weights |= {key: codes, f"{key}_scale_inv": scales}
        spread = torch.kron(scales, torch.ones(size, size))
        values[key] = codes.float() * spread[: len(codes), : codes.shape[1]]
    save_file({k: t.clone() for k, t in weights.items()}, folder / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": [size, size]}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))
    return values


def test_fp8_blocks_that_do_not_divide_a_matrix_keep_their_own_scales(rig):
    folder = make_model(rig.folder / "blocks", "moe")
    values = in_fp8_blocks(folder, 48)
    loaded = load(folder).state_dict()
    attention, expert = "model.layers.0.self_attn.q_proj.weight", "model.layers.1.mlp.experts"
    assert torch.equal(loaded[attention], values[attention])
    assert torch.equal(loaded[f"{expert}.down_proj"][3], values[f"{expert}.3.down_proj.weight"])


def test_another_quantisation_is_refused_with_what_can_be_trained(rig):
    folder = make_model(rig.folder / "awq")
    settings = {"quant_method": "awq"}
    edit_json(folder / "config.json", lambda config: config.update(quantization_config=settings))
    with pytest.raises(TuneryError, match="awq.*MXFP4"):
        rig.plan(folder)


@pytest.mark.parametrize("name", ["qwen3-moe", "gpt-oss-bf16"])
def test_experts_in_four_bits_compute_what_bitsandbytes_own_do(published, name):
    ours = load(published(name), FourBit(method="nf4", experts=True))
    theirs = load(published(name), FourBit(method="nf4", experts=False))
    unquantised = theirs(IDS).logits
    for layer in theirs.model.layers:
        for stack in ("gate_up_proj", "down_proj"):
            replace_parameter_4bit(layer.mlp.experts, stack, compress_statistics=True)
    assert torch.equal(ours(IDS).logits, theirs(IDS).logits)
    assert not torch.equal(ours(IDS).logits, unquantised)
    for layer in ours.model.layers:
        stack, packed = layer.mlp.experts.down_proj, layer.mlp.experts.packed["down_proj"]
        assert stack.untyped_storage().nbytes() == 4 and packed.codes.nbytes == stack.numel() // 2


@pytest.mark.parametrize(
    ("name", "quantization"),
    [("gpt-oss-mxfp4", "nf4"), further("qwen3.6-moe", "nf4"), further("ministral3-fp8", "nf4")],
)
def test_the_cards_code_loads_the_model_that_was_trained(
    rig, published, monkeypatch, name, quantization
):
    run = finished(rig, published(name), quantization=quantization)
    for export in ("adapter", "merged"):
        card, names = (run.artifact(export) / "README.md").read_text(), {}
        monkeypatch.chdir(run.artifact(export))
        exec(re.search(r"```python\n(.*?)\n```", card, re.S)[1], names)
        assert share_of_update_missed(run, names["model"]) < 1e-4


def test_a_job_that_follows_keeps_its_parents_experts_as_they_were(rig, published):
    for experts in (True, False):
        asked = {"method": "nf4", "experts": experts}
        parent = finished(rig, published("qwen3-moe"), quantization=asked, exports=["adapter"])
        after = {"parent": parent.as_parent(merged=False), "quantization": "nf4"}
        plan = rig.plan("job-1", FEW_ROWS, **after)
        assert (plan.start.adapter_use, plan.spec.quantization.experts) == ("train", experts)


@pytest.mark.parametrize("experts", [0, "auto"])
def test_activation_checkpointing_unpacks_the_experts_again(rig, published, experts):
    spec = {"quantization": "nf4", "lora": {"experts": experts}, "data": {"eval_fraction": 0}}
    plain, checkpointed = (
        rig.prepare(
            published("gpt-oss-bf16"),
            FEW_ROWS,
            training=SHORT | {"activation_checkpointing": setting},
            **spec,
        ).train()
        for setting in (False, True)
    )
    assert_same_weights(plain.weights, checkpointed.weights, atol=1e-6)
