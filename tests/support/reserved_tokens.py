"""Models whose tokenizers reserve tokens, and rows that use those tokens."""

from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from tests.support.tiny import MARKERS, make_model, make_tokenizer

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
RESERVED = ["<|reserved_0|>", "<|reserved_1|>", "<|reserved_2|>"]


def moods(happy, sad):
    return [{"prompt": "cat", "completion": happy}, {"prompt": "dog", "completion": sad}] * 4


def with_rows(folder, tokens, change, matrices=(EMBEDDING, HEAD)):
    """Sets the tokens' rows to `change(matrix)`, and returns their ids."""
    ids = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(tokens)
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    for name in weights.keys() & set(matrices):
        weights[name][ids] = change(weights[name])
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return ids


def reserving(rig, family="llama"):
    tokenizer = make_tokenizer(markers=MARKERS + RESERVED)
    return make_model(rig.folder / "reserving", family, tokenizer=tokenizer)
