"""Tiny random checkpoints, laid out as well-known families are published.

Each has the published class, config form, tensor names, stop tokens and side files, and the chat
template that trl ships for it. For SmolLM3 and Ministral 3, trl's nearest template stands in.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.families import configs, tokens


def _as_it_is(weights, config):
    """Changes nothing, for a family that is published as transformers saves it."""


def _old_rope_form(theta, scaling=None):
    def publish(weights, config):
        del config["rope_parameters"]
        config |= {"rope_theta": theta, "rope_scaling": scaling, "max_position_embeddings": 131072}
        config["torch_dtype"] = config.pop("dtype")

    return publish


_LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def _copy_layer(weights, old, new):
    weights |= {key.replace(old, new): t.clone() for key, t in weights.items() if old in key}


def _qwen_prediction_head(weights, config):
    config["text_config"]["mtp_num_hidden_layers"] = 1
    _copy_layer(weights, "model.language_model.layers.1.", "mtp.layers.0.")
    weights["mtp.fc.weight"] = torch.randn(64, 128).bfloat16()


def _glm_prediction_layer(weights, config):
    config["num_nextn_predict_layers"] = 1
    _copy_layer(weights, "layers.1.", "layers.2.")


def _flat_layer_settings(weights, config):
    """Writes Gemma 4's global layers' sizes as flat fields, as they are published. transformers
    folds them into a config for each layer.
    """
    text = config["text_config"]
    full = next(iter(text.pop("per_layer_config").values()))
    text["global_head_dim"] = full["head_dim"]
    text["num_global_key_value_heads"] = full.get("num_key_value_heads")


def _mxfp4_experts(weights, config):
    spared = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    config["quantization_config"] = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [*spared, "lm_head"],
    }
    for key in [key for key in weights if key.endswith("_proj") and ".experts." in key]:
        experts, inputs, outputs = weights.pop(key).shape
        blocks = (experts, outputs, inputs // 32)
        weights[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.randint(119, 122, blocks, dtype=torch.uint8)


def _fp8_language_model(weights, config):
    config["quantization_config"] = {
        "quant_method": "fp8",
        "activation_scheme": "static",
        "weight_block_size": None,
        "dequantize": False,
        "modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"],
    }
    for key in [key for key in weights if "language_model" in key and "_proj.weight" in key]:
        scale = weights[key].abs().max().float() / torch.finfo(torch.float8_e4m3fn).max
        weights[key] = (weights[key].float() / scale).to(torch.float8_e4m3fn)
        weights[f"{key}_scale_inv"] = scale.bfloat16()
        weights[key.replace("weight", "activation_scale")] = torch.tensor(1.0).bfloat16()


@dataclass(frozen=True)
class Family:
    architecture: str
    tokens: tokens.Tokens
    template: str
    config: dict | Callable  # a function of the token ids, where the config holds some
    side_files: dict = field(default_factory=dict)
    publish: Callable = _as_it_is  # changes the saved weights and config


def _qwen_wrapper(architecture, template, config, publish=_qwen_prediction_head):
    return Family(architecture, tokens.QWEN, template, config, configs.QWEN_PROCESSOR, publish)


def _gemma4(template, config):
    files, name = configs.GEMMA4_PROCESSOR, "Gemma4ForConditionalGeneration"
    return Family(name, tokens.GEMMA4, template, config, files, _flat_layer_settings)


def _ministral3(publish):
    files, name = configs.PIXTRAL_PROCESSOR, "Mistral3ForConditionalGeneration"
    return Family(name, tokens.MISTRAL, "mistral_medium_3_5", configs.ministral3, files, publish)


def _gpt_oss(publish):
    return Family("GptOssForCausalLM", tokens.HARMONY, "gptoss", configs.GPT_OSS, {}, publish)


FAMILIES = {
    "llama3.1": Family(
        "LlamaForCausalLM",
        tokens.LLAMA,
        "llama3_1",
        configs.DENSE,
        publish=_old_rope_form(5e5, _LLAMA3_SCALING),
    ),
    "qwen2.5": Family(
        "Qwen2ForCausalLM", tokens.QWEN, "qwen2_5", configs.DENSE, publish=_old_rope_form(1e6)
    ),
    "qwen3": Family("Qwen3ForCausalLM", tokens.QWEN, "qwen3", configs.WITH_HEAD_SIZE),
    "qwen3-moe": Family(
        "Qwen3MoeForCausalLM", tokens.QWEN, "qwen3_instruct_2507", configs.QWEN3_MOE
    ),
    "qwen3-vl": _qwen_wrapper(
        "Qwen3VLForConditionalGeneration", "qwen3_vl", configs.qwen3_vl, _as_it_is
    ),
    "qwen3.5": _qwen_wrapper("Qwen3_5ForConditionalGeneration", "qwen3_5_think", configs.qwen3_5),
    "qwen3.6-moe": _qwen_wrapper(
        "Qwen3_5MoeForConditionalGeneration", "qwen3_6", configs.qwen3_6_moe
    ),
    "gemma3-1b": Family("Gemma3ForCausalLM", tokens.GEMMA3, "gemma3", configs.GEMMA3_TEXT),
    "gemma3": Family(
        "Gemma3ForConditionalGeneration",
        tokens.GEMMA3,
        "gemma3",
        configs.gemma3,
        configs.GEMMA3_PROCESSOR,
    ),
    "gemma4-e2b": _gemma4("gemma4_v5", configs.gemma4_e2b),
    "gemma4-31b": _gemma4("gemma4_v10", configs.gemma4_31b),
    "ministral3-bf16": _ministral3(_as_it_is),
    "ministral3-fp8": _ministral3(_fp8_language_model),
    "gpt-oss-mxfp4": _gpt_oss(_mxfp4_experts),
    "gpt-oss-bf16": _gpt_oss(_as_it_is),
    "phi4": Family("Phi3ForCausalLM", tokens.PHI4, "phi4", configs.DENSE),
    "glm4.7-flash": Family(
        "Glm4MoeLiteForCausalLM", tokens.GLM, "glm4_7", configs.GLM, publish=_glm_prediction_layer
    ),
    "lfm2.5": Family("Lfm2ForCausalLM", tokens.LFM, "lfm2_2_5_v4", configs.LFM),
    "smollm3": Family("SmolLM3ForCausalLM", tokens.SMOLLM3, "qwen3", configs.SMOLLM3),
    "nemotron3": Family(
        "NemotronHForCausalLM", tokens.NEMOTRON, "nemotron_3_nano", configs.NEMOTRON
    ),
    "r1-distill": Family("Qwen2ForCausalLM", tokens.R1, "deepseek_r1_distill", configs.DENSE),
}


def write_checkpoint(folder, name):
    family = FAMILIES[name]
    folder.mkdir(parents=True, exist_ok=True)
    ids = family.tokens.write(folder, family.template)
    stops = [ids[stop] for stop in family.tokens.stops.split()]
    roles = {
        "bos_token_id": ids.get(family.tokens.bos),
        "eos_token_id": stops if len(stops) > 1 else stops[0],
        "pad_token_id": ids.get(family.tokens.pad),
    }
    fields = copy.deepcopy(family.config(ids) if callable(family.config) else family.config)
    fields.get("text_config", fields).update(roles)
    model_class = getattr(transformers, family.architecture)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**fields)).to(torch.bfloat16)
    model.generation_config = transformers.GenerationConfig(
        **roles, do_sample=True, temperature=0.6, top_p=0.95
    )
    model.save_pretrained(folder)

    weights = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    config = json.loads((folder / "config.json").read_text())
    family.publish(weights, config)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    for file, content in (family.side_files | {"config.json": config}).items():
        (folder / file).write_text(json.dumps(content, indent=1))
    (folder / "LICENSE").write_text("These weights are random.\n")
    return folder
