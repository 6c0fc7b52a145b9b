"""Random models with the shapes of real ones. Memory and speed do not depend on the values."""

from pathlib import Path

import torch
import transformers as hf

from tests.support.tiny import make_tokenizer


def _sizes(hidden: int, mlp: int, layers: int, heads: int, kv: int, vocabulary: int) -> dict:
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv,
        "vocab_size": vocabulary,
        "max_position_embeddings": 32_768,
    }


def _experts(count: int, active: int, width: int) -> dict:
    return {"num_experts": count, "num_experts_per_tok": active, "moe_intermediate_size": width}


_TIED = {"tie_word_embeddings": True}
SHAPES = {
    "llama-135m": lambda: hf.LlamaConfig(**_sizes(576, 1536, 30, 9, 3, 49_152), **_TIED),
    "qwen3-60m": lambda: hf.Qwen3Config(
        **_sizes(384, 1152, 12, 8, 4, 100_000), head_dim=64, **_TIED
    ),
    "gemma2-50m": lambda: hf.Gemma2Config(**_sizes(512, 2048, 8, 4, 2, 32_000), head_dim=128),
    "gpt2-82m": lambda: hf.GPT2Config(n_layer=6, n_positions=2048),
    "phi3-100m": lambda: hf.Phi3Config(**_sizes(768, 2048, 8, 12, 12, 32_064), pad_token_id=None),
    "qwen3.5-90m": lambda: hf.Qwen3_5TextConfig(
        **_sizes(512, 1536, 12, 4, 2, 32_000), linear_num_key_heads=4, linear_num_value_heads=8
    ),
    # About Qwen3.5-0.8B's proportions: three gated delta layers to each attention layer.
    "qwen3.5-150m": lambda: hf.Qwen3_5TextConfig(
        **_sizes(640, 1920, 16, 5, 1, 49_152),
        linear_num_key_heads=10,
        linear_num_value_heads=10,
        **_TIED,
    ),
    "qwen3-moe-140m": lambda: hf.Qwen3MoeConfig(
        **_sizes(512, 1536, 8, 8, 2, 32_000), **_experts(32, 4, 256)
    ),
    "qwen3-moe-1b": lambda: hf.Qwen3MoeConfig(
        **_sizes(1024, 3072, 12, 16, 4, 32_000), **_experts(64, 8, 384)
    ),
    "qwen3-0.6b": lambda: hf.Qwen3Config(**_sizes(1024, 3072, 28, 16, 8, 151_936), **_TIED),
    "llama-1b": lambda: hf.LlamaConfig(**_sizes(2048, 8192, 16, 32, 8, 128_256), **_TIED),
    "gemma2-2b": lambda: hf.Gemma2Config(**_sizes(2304, 9216, 26, 8, 4, 256_000)),
    "llama-8b": lambda: hf.LlamaConfig(**_sizes(4096, 14_336, 32, 32, 8, 128_256)),
}


def write_model(name: str, folder: Path, shard_size: str = "5GB") -> None:
    """Saves a random model of that shape with a tokenizer, in bfloat16 as models are published."""
    hf.logging.disable_progress_bar()
    tokenizer, config = make_tokenizer(), SHAPES[name]()
    config.bos_token_id, config.pad_token_id = tokenizer.bos_token_id, None
    config.eos_token_id = tokenizer.convert_tokens_to_ids(["<|end|>", "</s>"])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size=shard_size)
    tokenizer.save_pretrained(folder)
