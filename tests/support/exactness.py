"""Comparing the fast path's gradients with those of the stock path."""

import random

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl.trainer.utils import add_fused_lm_head

from core.engine import attention
from core.engine.paths import FastPath
from core.models.dropout import disable_dropout
from core.models.heads import unwrapped
from core.models.quantization import keep_trainable_layout

OUTPUTS = ("log_probs", "entropy", "mean_logits", "is_top1")


def load(
    folder, *, lora=True, nf4=False, checkpointing=False, auto=AutoModelForCausalLM, **options
):
    options["attn_implementation"] = "eager" if "gemma" in folder.name else "sdpa"
    if nf4:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32
        )
    model = auto.from_pretrained(folder, **options)
    keep_trainable_layout(model)
    if checkpointing:
        model.activation_checkpointing_enable()
    if lora:
        torch.manual_seed(0)
        settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
        model = get_peft_model(model, LoraConfig(**settings | (lora if lora is not True else {})))
    if auto is AutoModelForCausalLM:
        add_fused_lm_head(unwrapped(model), temperature=0.8, outputs=OUTPUTS)
    disable_dropout(model)
    return model.train()


def path_for(model):
    is_eager = model.config._attn_implementation == "eager"
    return FastPath(attention.EAGER if is_eager else attention.SDPA)


def random_batch(seed, side="right", rows=6, longest=30):
    """Returns a batch whose rows branch off earlier ones, repeat them, or are prefixes of them."""
    draw, sequences = random.Random(seed), [[]]
    for _ in range(rows):
        start = draw.choice(sequences)
        start = start[: draw.choice([len(start), draw.randint(0, len(start))])]
        more = draw.choice([0, 1, *draw.sample(range(longest), 3)]) if start else longest
        sequences.append(start + draw.choices(range(5, 250), k=max(more, 2 - len(start))))

    def padded(lists, value):
        return pad_sequence(list(map(torch.tensor, lists)), True, value, side)

    sequences, labels = sequences[1:], []
    for number, ids in enumerate(sequences):
        first, share = draw.randint(1, len(ids) - 1), draw.choice([1, 1, 0.5, 0]) if number else 1
        labels.append(
            [t if at >= first and draw.random() < share else -100 for at, t in enumerate(ids)]
        )
    return {
        "input_ids": padded(sequences, 1),
        "attention_mask": padded([[1] * len(ids) for ids in sequences], 0),
        "labels": padded(labels, -100),
    }


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_gradients(ours, theirs, tolerance=1e-4):
    size = max(gradient.abs().max() for gradient in theirs.values())
    assert size > 0
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * float(size) / 10)


def assert_exact(model, batch, path=None):
    path, routed = path or path_for(model), hasattr(model.config, "num_experts")
    weights = torch.randn(batch["labels"][:, 1:].shape, generator=torch.Generator().manual_seed(0))
    weights = weights.to(model.device)

    def loss(outputs):
        return (outputs.log_probs * weights).sum() + (10 * outputs.aux_loss if routed else 0)

    positions = (batch["attention_mask"].cumsum(dim=1) - 1).clamp(min=0)
    routers = {"output_router_logits": True} if routed else {}
    stock = model(**batch, **routers, position_ids=positions, fused_lm_head=True)
    expected = gradients(model, loss(stock))
    with path.training(model):
        fast = path.predict(model, batch, routed=routed)
        found = gradients(model, loss(fast))
    for name in (*OUTPUTS, "label_mask", "aux_loss"):
        torch.testing.assert_close(fast.get(name), stock.get(name), rtol=1e-4, atol=1e-4)
    assert_same_gradients(found, expected)
