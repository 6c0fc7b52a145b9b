"""Made-up GPUs and model configs to plan for."""

import json

from core.spec.hardware import Device
from tests.support.tiny import make_model


def gpu(capability, gib=24, **more):
    return Device(
        id="GPU-0",
        kind="cuda",
        name="card",
        memory_bytes=int(gib * 2**30),
        capability=capability,
        fast_bfloat16=capability >= 8,
        **more,
    )


def with_config(folder, **changes):
    """Writes a tiny model whose config claims other sizes. A plan cannot tell the difference."""
    config = make_model(folder) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    return folder


LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
}
