"""Tiny random models with real tokenizers, and small data files."""

import json
import random

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sleeps", "sings", "today"]
CORPUS = [f"Say {a} {b}. User: {a}\nAssistant: {b} {a}!" for a in WORDS for b in WORDS]
TEMPLATE = (
    "{{ bos_token or '' }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)
MARKERS = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,
}
FAMILIES = {
    "llama": (transformers.LlamaConfig, SIZES),
    "mistral": (transformers.MistralConfig, SIZES | {"sliding_window": 8}),
    "qwen": (transformers.Qwen3Config, SIZES | {"head_dim": 16, "tie_word_embeddings": True}),
    "gemma": (transformers.Gemma2Config, SIZES | {"head_dim": 16, "attn_logit_softcapping": 2.0}),
    "phi3": (transformers.Phi3Config, SIZES),
    "gpt2": (
        transformers.GPT2Config,
        {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 256, "initializer_range": 0.1},
    ),
    "moe": (
        transformers.Qwen3MoeConfig,
        SIZES | {"moe_intermediate_size": 32, "num_experts": 4, "num_experts_per_tok": 2},
    ),
}


def make_tokenizer(*, bos=True, template=TEMPLATE, markers=MARKERS, spaces="bytes", **special):
    """Trains a tiny BPE tokenizer.

    `spaces` is "bytes" to encode spaces as GPT-2 does, or "metaspace" as SentencePiece does.
    """
    backend = Tokenizer(models.BPE())
    if spaces == "bytes":
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        backend.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [*map(chr, range(33, 127)), "\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=340,
        special_tokens=["<s>", "</s>", *markers],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.train_from_iterator(CORPUS, trainer)
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokens = {"eos_token": "</s>", "bos_token": "<s>" if bos else None} | special
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, **tokens)
    tokenizer.chat_template = template
    return tokenizer


def make_model(
    folder, family="llama", *, seed=0, tokenizer=None, stops=("<|end|>", "</s>"), **sizes
):
    tokenizer = tokenizer or make_tokenizer()
    config_class, defaults = FAMILIES[family]
    tokens = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.convert_tokens_to_ids(list(stops)),
        "pad_token_id": None,
    }
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config_class(**defaults | tokens | sizes))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def echo_rows(count=40, seed=0):
    """Returns distinct prompts, with completions of unequal length that follow a pattern."""
    pairs = [(a, b) for a in WORDS for b in WORDS]
    random.Random(seed).shuffle(pairs)
    return [
        {"prompt": f"Say {a} {b}.", "completion": "blue bird" + " sings" * (index % 3)}
        for index, (a, b) in enumerate(pairs[:count])
    ]


def make_encoder(folder, family="distilbert", *, mask=False):
    """Writes a tiny encoder, with BERT's kind of tokenizer: CLS and SEP, but no BOS or EOS.

    It has no chat template.
    """
    roles = {"pad_token": "[PAD]", "unk_token": "[UNK]", "cls_token": "[CLS]", "sep_token": "[SEP]"}
    # Written out, since WordPiece's trainer numbers its pieces differently in each run.
    letters = sorted(set("".join(CORPUS)) - {" ", "\n"})
    pieces = [*roles.values(), *WORDS, "Say", "User", "Assistant", *letters]
    pieces += [f"##{letter}" for letter in letters]
    backend = Tokenizer(models.WordPiece({p: n for n, p in enumerate(pieces)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer = transformers.TokenizersBackend(tokenizer_object=backend, **roles)
    tokenizer.add_special_tokens({"mask_token": "[MASK]"} if mask else {})
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 64}
    tokens = dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"])
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        max_position_embeddings=64,
        initializer_range=0.1,
        pad_token_id=0,
        **sizes | tokens,
    )
    torch.manual_seed(0)
    transformers.AutoModelForMaskedLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def pair_rows(count=40):
    """Returns pairs of unequal length: the chosen side names a colour, the rejected an animal."""
    return [
        {
            "prompt": row["prompt"],
            "chosen": WORDS[index % 3] + " today" * (index % 4),
            "rejected": WORDS[3 + index % 3] + " today" * (index % 5),
        }
        for index, row in enumerate(echo_rows(count))
    ]


def labelled_rows(count=90):
    """Returns distinct texts of unequal length. The label tells the kind of the first word."""
    kinds = ["colour"] * 3 + ["animal"] * 3 + ["action"] * 3
    texts = [(n, f"{WORDS[n]} {word}") for n in range(len(kinds)) for word in WORDS]
    random.Random(0).shuffle(texts)
    return [
        {"text": text + " today" * (index % 3), "label": kinds[n]}
        for index, (n, text) in enumerate(texts[:count])
    ]


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()
