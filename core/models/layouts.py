"""Reads checkpoints of LLaDA, LLaDA-MoE, Dream and RND1 with transformers' own classes.

Each is a Llama, Qwen2 or Qwen3-MoE without the causal mask, under other names. Their own code was
written for transformers 4, and does not run under 5.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

Fields = dict[str, Any]


@dataclass(frozen=True)
class CheckpointLayout:
    family: str
    native: str  # the transformers model type that computes the same
    defaults: Fields  # what its own code takes for a field that is left out
    translate: Callable[[Fields], Fields]
    needs: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # the values supported
    renames: dict[str, str] = field(default_factory=dict)  # of weights, as patterns
    tokenizer_type: str | None = None  # where its tokenizer has code of its own


@dataclass(frozen=True)
class Published:
    layout: CheckpointLayout
    fields: Fields

    @property
    def obstacle(self) -> str | None:
        """Why the transformers class cannot replace the model's own code, or None if it can."""
        for name, allowed in self.layout.needs.items():
            if (value := self.fields.get(name)) not in allowed:
                return (
                    f"its config has {name} = {json.dumps(value)}, and transformers' "
                    f"{self.layout.native} can stand in only for {json.dumps(allowed[0])}"
                )
        return None

    def native_config(self) -> PreTrainedConfig:
        fields = self.fields
        shared = _some(fields, "bos_token_id eos_token_id mask_token_id quantization_config")
        return AutoConfig.for_model(
            self.layout.native,
            **{"bos_token_id": None, "eos_token_id": None} | shared | self.layout.translate(fields),
            dtype=fields.get("dtype") or fields.get("torch_dtype"),
            diffusion_family=self.layout.family,
            is_causal=False,
            use_cache=False,
        )


def published_in(folder: Path) -> Published | None:
    """Returns the folder's config with its layout, or None if it has none of these layouts."""
    try:
        fields = json.loads((folder / "config.json").read_bytes())
        model_type = fields["model_type"].lower()
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None  # transformers will say what is wrong with it
    if model_type == "llada" and "num_experts" in fields:  # both are published as this type
        model_type = "lladamoe"
    layout = _LAYOUTS.get(model_type)
    return Published(layout, layout.defaults | fields) if layout else None


def _some(fields: Fields, names: str) -> Fields:
    return {name: fields[name] for name in names.split() if fields.get(name) is not None}


_DECODER = (
    "vocab_size hidden_size num_hidden_layers num_attention_heads hidden_act rms_norm_eps "
    "max_position_embeddings tie_word_embeddings attention_dropout"
)


def _decoder(fields: Fields) -> Fields:
    scaling = fields.get("rope_scaling") or {}
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    return _some(fields, _DECODER) | {
        "num_key_value_heads": fields.get("num_key_value_heads") or fields["num_attention_heads"],
        "rope_parameters": scaling | {"rope_type": kind, "rope_theta": fields["rope_theta"]},
    }


def _llada(fields: Fields) -> Fields:
    shared_keys = 1 if fields.get("multi_query_attention") else fields["n_heads"]
    return {
        "vocab_size": fields["embedding_size"] or fields["vocab_size"],
        "hidden_size": fields["d_model"],
        "intermediate_size": fields.get("mlp_hidden_size")
        or fields["mlp_ratio"] * fields["d_model"],
        "num_hidden_layers": fields["n_layers"],
        "num_attention_heads": fields["n_heads"],
        "num_key_value_heads": fields.get("n_kv_heads") or shared_keys,
        "hidden_act": fields["activation_type"],
        "rms_norm_eps": fields["rms_norm_eps"],
        "max_position_embeddings": fields["max_sequence_length"],
        "rope_parameters": {"rope_type": "default", "rope_theta": fields["rope_theta"]},
        "tie_word_embeddings": fields["weight_tying"],
        "attention_dropout": fields.get("attention_dropout", 0.0),
    }


def _llada_moe(fields: Fields) -> Fields:
    dense = [layer for layer, routes in enumerate(fields.get("moe_layer_freq", [])) if not routes]
    return (
        _decoder(fields)
        | _some(fields, "attention_bias num_experts num_experts_per_tok")
        | ({"intermediate_size": fields["dense_intermediate_size"]} if dense else {})
        | {
            "moe_intermediate_size": fields["expert_intermediate_size"],
            "mlp_only_layers": dense,
            "norm_topk_prob": False,  # its code ignores the config's
        }
    )


def _dream(fields: Fields) -> Fields:
    return _decoder(fields) | _some(fields, "intermediate_size")


def _rnd1(fields: Fields) -> Fields:
    # Its code sets these whatever the config says.
    fixed = {"rope_theta": 1e6, "rope_scaling": None, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
    sizes = "head_dim intermediate_size moe_intermediate_size num_experts num_experts_per_tok"
    return _decoder(fields | fixed) | _some(fields, sizes) | {"norm_topk_prob": True}


_OFF = (False, None)
_LLADA_BLOCK = {
    "attn_norm": "input_layernorm",
    "q_proj": "self_attn.q_proj",
    "k_proj": "self_attn.k_proj",
    "v_proj": "self_attn.v_proj",
    "attn_out": "self_attn.o_proj",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "mlp.gate_proj",
    "up_proj": "mlp.up_proj",
    "ff_out": "mlp.down_proj",
}
_LAYOUTS = {
    "llada": CheckpointLayout(
        "llada",
        "llama",
        {
            "embedding_size": 50304,
            "mlp_ratio": 4,
            "max_sequence_length": 1024,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e4,
            "weight_tying": True,
        },
        _llada,
        needs={
            "block_type": ("llama",),
            "layer_norm_type": ("rms",),
            "activation_type": ("silu", "gelu", "relu"),
            "rope": (True,),
            "block_group_size": (1, None),
            "quantization_config": (None,),
        }
        | dict.fromkeys(["alibi", "attention_layer_norm", "input_emb_norm", "scale_logits"], _OFF)
        | dict.fromkeys(["include_bias", "include_qkv_bias", "bias_for_layer_norm"], _OFF),
        renames={
            r"model\.transformer\.wte\.": "model.embed_tokens.",
            r"model\.transformer\.ln_f\.": "model.norm.",
            r"model\.transformer\.ff_out\.": "lm_head.",
        }
        | {
            rf"model\.transformer\.blocks\.(\d+)\.{theirs}\.": rf"model.layers.\1.{ours}."
            for theirs, ours in _LLADA_BLOCK.items()
        },
    ),
    "lladamoe": CheckpointLayout(
        "llada-moe",
        "qwen3_moe",
        {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096},
        _llada_moe,
        needs={
            "qk_layernorm": (True,),
            "partial_rotary_factor": (1, None),
            "shared_expert_intermediate_size": (None,),
            "clip_qkv": (None,),
            "moe_router_enable_expert_bias": _OFF,
        },
    ),
    "dream": CheckpointLayout(
        "dream", "qwen2", {"rope_theta": 1e4}, _dream, tokenizer_type="qwen2"
    ),
    "rnd1": CheckpointLayout(
        "rnd1",
        "qwen3_moe",
        {
            "num_hidden_layers": 48,
            "num_attention_heads": 32,
            "num_key_value_heads": 4,
            "head_dim": 128,
            "max_position_embeddings": 40960,
            "eos_token_id": 151645,
        },
        _rnd1,
    ),
}
