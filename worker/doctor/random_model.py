"""Writes a Llama with random weights, for the doctor's trials, which must not need the hub.

python -m worker.doctor.random_model FOLDER SIZE
"""

import sys
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SIZES = {
    "tiny": (64, 128, 2, 4, 2, 320),
    "small": (256, 768, 4, 4, 2, 4096),  # 5 million parameters, for a CPU
    "large": (1536, 5120, 16, 12, 4, 65_536),  # 680 million, for a GPU
}
_END = "<|end|>"
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}" + _END + "{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_random_model(folder: Path, size: str) -> None:
    sizes = dict(zip(_FIELDS, SIZES[size], strict=True))
    tokenizer = _byte_tokenizer(sizes["vocab_size"])
    config = transformers.LlamaConfig(**sizes, bos_token_id=None, eos_token_id=0)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def _byte_tokenizer(size: int) -> transformers.PreTrainedTokenizerBase:
    """Returns a tokenizer with a token for each byte. Numbers fill up the vocabulary."""
    tokens = [_END, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokens += [f"{number:05}" for number in range(size - len(tokens))]
    backend = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return transformers.TokenizersBackend(
        tokenizer_object=backend, eos_token=_END, chat_template=_TEMPLATE
    )


if __name__ == "__main__":
    write_random_model(Path(sys.argv[1]), sys.argv[2])
