"""Tiny hybrid models for each kind of recurrent layer, and batches shaped like each algorithm's."""

import random

import torch
import transformers

from core.engine.batches import collate
from tests.support.families import configs

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 32}
_LINEAR = {"linear_num_heads": 2, "linear_head_dim": 16, "num_key_value_heads": 4}
# Families that have no published layout among the fixtures.
UNPUBLISHED = {
    "granite4": (
        "granitemoehybrid",
        _MAMBA
        | {"layer_types": ["linear_attention", "full_attention"], "shared_intermediate_size": 64}
        | {"num_local_experts": 4, "num_experts_per_tok": 2},
    ),
    "falcon-h1": ("falcon_h1", _MAMBA | {"mamba_d_ssm": 128, "head_dim": 16}),
    "kimi-linear": (
        "kimi_linear",
        _LINEAR
        | {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
        | {"kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16},
    ),
}


def write_unpublished(folder, name):
    model_type, fields = UNPUBLISHED[name]
    special = {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3}
    config = transformers.AutoConfig.for_model(model_type, **configs.DENSE | fields | special)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@torch.no_grad()
def lengthen_memory(model):
    """Makes the recurrent state matter. Random weights forget within a few tokens, and their
    convolutions are so small that the state adds almost nothing to the output."""
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.fill_(-4)
        elif name.endswith("dt_bias"):
            parameter.fill_(0)
        elif "conv" in name and parameter.dim() == 3:
            parameter.normal_(generator=torch.Generator().manual_seed(0))
    return model


def shaped_batch(shape):
    """Returns rows that share a system prompt, with 1, 2 or 6 completions for each prompt."""
    draw = random.Random(0)

    def tokens(least, most):
        return draw.choices(range(5, 250), k=draw.randint(least, most))

    prompts, completions = {"sft": (4, 1), "dpo": (2, 2), "grpo": (1, 6)}[shape]
    system, examples = tokens(20, 20), []
    for _ in range(prompts):
        prompt, opening = system + tokens(30, 70), tokens(3, 3)
        ends = [opening[: draw.randint(0, 3)] + tokens(1, 70) for _ in range(completions)]
        trained = [[False] * len(prompt) + [True] * len(end) for end in ends]
        examples.append({"input_ids": [prompt + end for end in ends], "trained": trained})
    batch = collate(examples, pad_id=1)
    del batch["example"]
    return batch
