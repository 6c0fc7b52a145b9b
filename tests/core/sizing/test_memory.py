"""The memory estimate on hybrid models and mixtures of experts."""

import json
import re

import pytest
import torch
import transformers

from core.errors import TuneryError
from core.sizing.shape import Shape
from tests.support.families.jobs import as_published
from tests.support.families.sweep import write_without_weights
from tests.support.planning import LLAMA_8B, gpu, with_config

GIB = 2**30
ROWS = [{"text": f"{number} " + "red " * 3000} for number in range(20)]
GPT_OSS_20B = {"num_hidden_layers": 24, "num_local_experts": 32}
GPT_OSS_20B["quantization_config"] = {"quant_method": "mxfp4"}
QWEN3_30B = {"num_hidden_layers": 48, "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}


def kept_by_autograd(model, layer, tokens):
    """The bytes that one layer saves in a real forward pass, without the weights."""
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    kept, inside = {}, []

    def save(tensor):
        storage = tensor.untyped_storage()
        if inside and storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage
        return tensor

    layer.register_forward_pre_hook(lambda *_: inside.append(True))
    layer.register_forward_hook(lambda *_: inside.clear())
    model.requires_grad_(False).enable_input_require_grads()
    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        model(input_ids=torch.randint(400, (1, tokens)), use_cache=False)
    return sum(storage.nbytes() for storage in kept.values())


@pytest.mark.parametrize(
    ("name", "index"),
    [("qwen3.5", 0), ("qwen3.6-moe", 0), ("nemotron3", 0), ("nemotron3", 2), ("lfm2.5", 0)],
)
def test_the_trace_finds_what_a_layer_really_keeps(published, name, index):
    model = as_published(published(name), dtype=torch.bfloat16)
    with torch.device("meta"):
        skeleton = type(model)(model.config)
    traced = Shape.of(skeleton).activations.frozen[index].kept.bytes(2)
    real = kept_by_autograd(model, model.get_decoder().layers[index], 512) / 512
    assert traced == pytest.approx(real, rel=0.05)


def test_the_state_of_recurrent_layers_is_counted_for_sampling(published):
    model = as_published(published("qwen3.5"))
    with torch.device("meta"):
        shape = Shape.of(type(model)(model.config))
    recurrent = 4 * 16 * 16  # value heads, each with a matrix of keys by values
    convolution = (2 * 2 * 16 + 4 * 16) * 4  # queries, keys and values of the last four tokens
    assert (shape.attending, shape.activations.state_bytes) == (1, 4 * (recurrent + convolution))


@pytest.mark.parametrize(
    ("model_type", "fields", "billions", "lora"),
    [
        ("gpt_oss", GPT_OSS_20B, 20.9, {}),
        ("qwen3_moe", QWEN3_30B, 30.5, {"targets": ["q_proj", "k_proj", "v_proj", "o_proj"]}),
    ],
    ids=["gpt-oss-20b", "qwen3-30b-a3b"],
)
def test_a_real_mixture_of_experts_plans_onto_one_card_of_24_gib(
    rig, model_type, fields, billions, lora
):
    config = transformers.AutoConfig.for_model(model_type, **fields)
    model = write_without_weights(rig.folder / "model", config)
    rig.device = gpu(8.9, 24, host_memory_bytes=32 * GIB)
    plan = rig.plan(model, ROWS, quantization="nf4", lora=lora)
    assert round(plan.parameters / 1e9, 1) == billions
    assert plan.parameters / 2 < plan.memory_bytes <= 0.9 * 24 * GIB
    assert plan.spec.quantization.experts is True and plan.spec.exports == ["adapter", "merged"]
    with pytest.raises(TuneryError, match="would fit with") as raised:
        rig.plan(model, ROWS, lora=lora)
    assert (
        json.loads(re.search(r"with (\{.*)\.$", raised.value.message)[1])["quantization"] == "nf4"
    )


def test_two_large_cards_shard_a_full_8b_job_and_say_that_it_is_tight(rig):
    model = with_config(rig.folder / "8b", **LLAMA_8B)
    rig.device, rig.count = gpu(9.0, 79.6, host_memory_bytes=256 * GIB), 2
    plan = rig.plan(model, ROWS, lora=None, resources={"devices": 2})
    assert plan.spec.resources.strategy == "sharded"
    assert 16 * plan.parameters / 2 < plan.memory_bytes < 77 * GIB
    assert any("may run out of memory" in warning for warning in plan.warnings)


def test_grouped_keys_without_the_flash_kernel_count_their_scores(rig):
    training = {"max_length": 2048, "activation_checkpointing": False, "micro_batch_tokens": 2048}
    model, estimates = with_config(rig.folder / "8b", **LLAMA_8B), []
    for capability in (8.0, 7.5):
        rig.device = gpu(capability, 200)
        plan = rig.plan(model, ROWS, dtype="float16", training=training | {"fast_path": False})
        estimates.append(plan.memory_bytes)
    scores = 32 * 32 * 2048**2 * 4  # of each layer and head, in float32
    assert estimates[1] - estimates[0] > scores


def test_a_model_that_cannot_checkpoint_its_activations_is_not_planned_to(rig):
    config = transformers.JetMoeConfig(num_hidden_layers=1)
    model = write_without_weights(rig.folder / "model", config)
    assert rig.plan(model).spec.training.activation_checkpointing is False
    with pytest.raises(TuneryError, match="cannot checkpoint") as raised:
        rig.plan(model, training={"activation_checkpointing": True})
    assert raised.value.param == "training.activation_checkpointing"
