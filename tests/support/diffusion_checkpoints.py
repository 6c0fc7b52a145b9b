"""Tiny checkpoints laid out as LLaDA, LLaDA-MoE, Dream and RND1 are published."""

import json
import zlib

import numpy as np
from safetensors.numpy import save_file

from tests.support.tiny import TEMPLATE, make_tokenizer

VOCABULARY, WIDTH, MLP, EXPERT, EXPERTS, MASK_ID = 352, 32, 48, 16, 4, 2
_DECODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": 1,
    "pad_token_id": 1,
    "tie_word_embeddings": False,
}
_ROUTED = {"num_experts": EXPERTS, "num_experts_per_tok": 2}
CONFIGS = {
    "llada": {
        "model_type": "llada",
        "architectures": ["LLaDAModelLM"],
        "block_type": "llama",
        "activation_type": "silu",
        "layer_norm_type": "rms",
        "rope": True,
        "rope_theta": 500000.0,
        "d_model": WIDTH,
        "n_heads": 4,
        "n_kv_heads": 2,
        "n_layers": 2,
        "mlp_hidden_size": MLP,
        "vocab_size": VOCABULARY,
        "embedding_size": VOCABULARY,
        "max_sequence_length": 256,
        "weight_tying": False,
        "eos_token_id": 1,
        "pad_token_id": 1,
        "mask_token_id": MASK_ID,
    },
    "llada-moe": _DECODER
    | _ROUTED
    | {
        "model_type": "llada",
        "architectures": ["LLaDAMoEModel"],
        "dense_intermediate_size": MLP,
        "expert_intermediate_size": EXPERT,
        "shared_expert_intermediate_size": None,
        "moe_layer_freq": [0, 1],
        "qk_layernorm": True,
        "partial_rotary_factor": 1,
        "rope_theta": 50000,
    },
    "dream": _DECODER
    | {
        "model_type": "Dream",
        "architectures": ["DreamModel"],
        "intermediate_size": MLP,
        "rope_theta": 1000000.0,
        "mask_token_id": MASK_ID,
    },
    "rnd1": _DECODER
    | _ROUTED
    | {
        "model_type": "rnd1",
        "architectures": ["RND1"],
        "head_dim": 8,
        "intermediate_size": MLP,
        "moe_intermediate_size": EXPERT,
        "rope_scaling": False,
        "sliding_window": False,
        "mask_token_id": MASK_ID,
    },
}
_FAULTY = "{% for m in messages %}{{ m.content }}<|eot_id|>{% endfor %}<|start_header_id|>"
_TOKENS = {
    "llada": (["<|mdm_mask|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], _FAULTY),
    "llada-moe": (["<|mask|>", "<|role_end|>"], TEMPLATE.replace("<|end|>", "<|role_end|>")),
    "dream": (["<|mask|>", "<|im_end|>"], TEMPLATE.replace("<|end|>", "<|im_end|>")),
    "rnd1": (["<|mask|>", "<|im_end|>"], TEMPLATE.replace("<|end|>", "<|im_end|>")),
}


def make_published(folder, family, *, markers=None, **changes):
    folder.mkdir(parents=True)
    code = {"auto_map": {"AutoConfig": "absent.Config", "AutoModel": "absent.Model"}}
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | code | changes))
    shapes = _llada_shapes() if family == "llada" else _decoder_shapes(family)
    weights = {name: _values(name, shape) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    own_markers, template = _TOKENS[family]
    markers = own_markers if markers is None else markers
    tokenizer = make_tokenizer(bos=False, bos_token="<s>", markers=markers, template=template)
    tokenizer.save_pretrained(folder)
    if family == "dream":  # it has a tokenizer class of its own, and no tokenizer.json
        tokenizer.backend_tokenizer.model.save(str(folder))
        (folder / "tokenizer.json").unlink()
        added = {n: {"content": t.content, "special": True} for n, t in _added(tokenizer)}
        settings = {
            "tokenizer_class": "DreamTokenizer",
            "auto_map": {"AutoTokenizer": ["tokenization_dream.DreamTokenizer", None]},
            "added_tokens_decoder": added,
            "bos_token": "<s>",
        } | dict.fromkeys(["eos_token", "pad_token", "unk_token"], "</s>")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def _added(tokenizer):
    return tokenizer.added_tokens_decoder.items()


def _values(name, shape):
    """Returns random weights that are the same on every machine, so logits can be pinned."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.3, 0.3, shape)
    return (values + (len(shape) == 1 and name.endswith("weight"))).astype(np.float32)


def _llada_shapes():
    block = {"attn_norm": [WIDTH], "ff_norm": [WIDTH], "ff_out": [WIDTH, MLP]}
    block |= dict.fromkeys(["q_proj", "attn_out"], (WIDTH, WIDTH))
    block |= dict.fromkeys(["k_proj", "v_proj"], (WIDTH // 2, WIDTH))
    block |= dict.fromkeys(["ff_proj", "up_proj"], (MLP, WIDTH))
    shapes = {"wte": [VOCABULARY, WIDTH], "ff_out": [VOCABULARY, WIDTH], "ln_f": [WIDTH]}
    shapes |= {f"blocks.{n}.{name}": shape for n in range(2) for name, shape in block.items()}
    return {f"model.transformer.{name}.weight": shape for name, shape in shapes.items()}


def _decoder_shapes(family):
    def mlp(name, size):
        rising = {f"{name}.{part}_proj.weight": [size, WIDTH] for part in ("gate", "up")}
        return rising | {f"{name}.down_proj.weight": [WIDTH, size]}

    shapes = dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], (VOCABULARY, WIDTH))
    shapes["model.norm.weight"] = [WIDTH]
    for n in range(2):
        layer = {f"{name}_layernorm.weight": [WIDTH] for name in ("input", "post_attention")}
        for part, size in {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2, "o": WIDTH}.items():
            layer[f"self_attn.{part}_proj.weight"] = [size, WIDTH]
            if family == "dream" and part != "o":
                layer[f"self_attn.{part}_proj.bias"] = [size]
            if family != "dream" and part in "qk":
                layer[f"self_attn.{part}_norm.weight"] = [8]
        if family == "dream" or (family, n) == ("llada-moe", 0):
            layer |= mlp("mlp", MLP)
        else:
            layer["mlp.gate.weight"] = [EXPERTS, WIDTH]
            for expert in range(EXPERTS):
                layer |= mlp(f"mlp.experts.{expert}", EXPERT)
        shapes |= {f"model.layers.{n}.{name}": shape for name, shape in layer.items()}
    return shapes
