"""The fast path gives the loss and the gradients of TRL's own forward pass."""

from unittest.mock import Mock, patch

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, Gemma3Config

from core.engine import attention, head, kernel_choice, kernels, layout, products, short_attention
from core.engine.paths import FastPath, StockPath
from core.engine.support import is_causal, why_not_served
from tests.support.exactness import (
    assert_exact,
    assert_same_gradients,
    gradients,
    load,
    path_for,
    random_batch,
)
from tests.support.tiny import FAMILIES, SIZES


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that a tiny batch has several blocks, and a tiny vocabulary several tiles."""
    monkeypatch.setitem(layout.SMALL_BLOCK, "cpu", 8)
    monkeypatch.setattr(short_attention, "QUERIES_AT_ONCE", 7)
    monkeypatch.setattr(head, "TILE_LOGITS", 1)


@pytest.mark.parametrize(
    "settings",
    [{}, {"lora": False}, {"checkpointing": True}, {"nf4": True, "checkpointing": True}],
    ids=["lora", "full", "checkpointing", "qlora"],
)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_exact_with_padding_on_either_side(tiny, family, settings):
    model = load(tiny(family), **settings)
    for seed, side in ((1, "right"), (2, "left")):
        batch = random_batch(seed, side)
        assert batch["input_ids"].shape[1] > 16  # twice Mistral's window
        assert_exact(model, batch)


@pytest.mark.parametrize("most_keys", [0, 512], ids=["fused", "short"])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_any_shape_of_batch_is_exact(tiny, family, most_keys, monkeypatch):
    monkeypatch.setattr(short_attention, "MOST_KEYS", most_keys)
    model = load(tiny(family))
    path = path_for(model)
    for seed in range(40):
        rows, longest = 1 + seed % 9, [3, 12, 60][seed % 3]
        assert_exact(model, random_batch(seed, ["left", "right"][seed % 2], rows, longest), path)


@pytest.mark.parametrize(
    "family, options",
    [
        ("gemma", {"final_logit_softcapping": 1.5, "sliding_window": 5}),
        ("gemma", {"final_logit_softcapping": 1.5, "lora": False}),
        ("llama", {"lora": {"use_dora": True}}),
        ("llama", {"lora": {"use_rslora": True, "modules_to_save": ["lm_head", "norm"]}}),
        ("gpt2", {"lora": {"bias": "all"}}),
        ("llama", {"lora": {"target_modules": ["embed_tokens", "v_proj"]}}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
    ],
    ids=str,
)
def test_other_heads_and_adapters_are_exact(tiny, family, options):
    assert_exact(load(tiny(family), **options), random_batch(1))


def use_everywhere(monkeypatch, name):
    """Sends even a tiny model's products to one kernel, and returns a spy on it."""
    chosen = kernel_choice.Kernels(many_rows=name, few_rows=name)
    choice = kernel_choice.KernelChoice(float32=chosen, bfloat16=chosen)
    monkeypatch.setattr(kernel_choice, "_in_use", choice)
    monkeypatch.setattr(products, "SMALL_PRODUCT", 1)
    monkeypatch.setitem(kernels.KERNELS, name, spy := Mock(wraps=kernels.KERNELS[name]))
    return spy


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize(
    "settings",
    [{}, {"lora": False}, {"nf4": True}, {"attention_bias": True, "checkpointing": True}],
    ids=str,
)
def test_training_with_onednn_is_exact(tiny, monkeypatch, settings):
    spy = use_everywhere(monkeypatch, "onednn")
    assert_exact(load(tiny(), **settings), random_batch(1))
    assert spy.call_count >= 2 * 7 * 3


@pytest.mark.parametrize("lora", [True, False])
def test_widened_bfloat16_is_as_near_to_float32_as_the_stock_path(tiny, monkeypatch, lora):
    spy, batch = use_everywhere(monkeypatch, "widened"), random_batch(1)

    def gradient(path, dtype):
        model = load(tiny(), lora=lora, dtype=dtype if lora else torch.float32)
        with path.training(model):
            with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
                loss = path.predict(model, batch).log_probs.sum()
            return torch.cat([each.flatten() for each in gradients(model, loss).values()])

    exact, stock = gradient(StockPath(), torch.float32), gradient(StockPath(), torch.bfloat16)
    fast = gradient(FastPath(attention.SDPA), torch.bfloat16)
    assert (fast - exact).norm() <= 1.5 * (stock - exact).norm() < 0.1 * exact.norm()
    assert spy.call_count >= 2 * 7 * 3


def test_a_trained_head_with_a_bias_has_the_gradients_of_plain_torch():
    torch.manual_seed(0)
    given = [torch.randn(shape, requires_grad=True) for shape in ((9, 8), (600, 8), (600,))]
    targets, pull = torch.randint(600, (9,)), torch.randn(9)
    logits = 3 * torch.tanh(0.5 * torch.nn.functional.linear(*given) / 3) / 0.7
    expected = logits.log_softmax(dim=1)[range(9), targets]
    found, *_ = head.score_targets(given[0], head.Head(*given[1:], 0.5, 3, 0.7), targets)
    torch.testing.assert_close(*(torch.autograd.grad(y, given, pull) for y in (found, expected)))


def test_the_text_model_of_a_multimodal_one_is_exact(tmp_path):
    text = SIZES | {"vocab_size": 256, "head_dim": 16, "sliding_window": 6}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    vision |= {"num_hidden_layers": 1, "image_size": 32, "patch_size": 2}
    model = AutoModelForCausalLM.from_config(Gemma3Config(text_config=text, vision_config=vision))
    assert is_causal(model) and why_not_served(model, 100) is None
    model.save_pretrained(tmp_path)
    lora = {"target_modules": r".*language_model.*_proj"}
    assert_exact(load(tmp_path, lora=lora), random_batch(1))


def test_a_sampling_step_shares_its_products_among_threads(tiny, monkeypatch):
    model, ids = load(tiny(), attention_bias=True).eval(), torch.arange(5, 9)[:, None]
    for name, parameter in model.named_parameters():
        parameter.data += 0.1 * name.endswith("bias")
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with torch.no_grad():
        stock = model(ids).logits
        with path_for(model).sampling(model), patch("torch.bmm", wraps=torch.bmm) as products:
            torch.testing.assert_close(model(ids).logits, stock, rtol=1e-4, atol=1e-4)
    assert products.call_count >= 2 * 7


@pytest.mark.parametrize("family", ["mistral", "gpt2"])
def test_a_reward_model_is_exact(tiny, family):
    lora = {"task_type": "SEQ_CLS"}
    options = {"auto": AutoModelForSequenceClassification, "num_labels": 1, "pad_token_id": 1}
    model, batch = load(tiny(family), lora=lora, **options), random_batch(1)
    stock = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    expected, path = gradients(model, stock.sigmoid().sum()), path_for(model)
    with path.training(model):
        fast = path.score(model, batch).logits
        assert_same_gradients(gradients(model, fast.sigmoid().sum()), expected)
    torch.testing.assert_close(fast, stock, rtol=1e-4, atol=1e-4)


def varlen_on_a_cpu(query, key, value, queries, keys, most_q, most_k, *, scale, window_size, **_):
    """What flash attention's variable-length kernel is documented to compute."""
    assert (queries.diff().max(), keys.diff().max()) == (most_q, most_k)
    assert queries.dtype == keys.dtype == torch.int32 and window_size[1] == 0
    sizes, outputs = keys.diff().tolist(), []
    for parts in zip(
        query.split(queries.diff().tolist()), key.split(sizes), value.split(sizes), strict=True
    ):
        places = torch.arange(len(parts[1]))
        behind = places[-len(parts[0]) :, None] - places
        seen = (behind >= 0) & ((behind <= window_size[0]) | (window_size[0] == -1))
        output = torch.nn.functional.scaled_dot_product_attention(
            *(part.transpose(0, 1) for part in parts), seen, scale=scale, enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_spans_for_a_variable_length_kernel_are_exact(tiny, family, monkeypatch):
    calls, real = [], attention.varlen.varlen_attn

    def kernel(*inputs, **settings):
        calls.append(real(*(t.to("meta") if torch.is_tensor(t) else t for t in inputs), **settings))
        return varlen_on_a_cpu(*inputs, **settings)

    monkeypatch.setattr(attention, "has_varlen_kernel", lambda *_: True)
    monkeypatch.setattr(attention.varlen, "varlen_attn", kernel)
    model = load(tiny(family), checkpointing=True)
    assert_exact(model, random_batch(1, rows=3), FastPath(attention.VARLEN))
    assert len(calls) == 2 * 2
    batch = random_batch(0, rows=16)
    batch["input_ids"][:, :28] = 7
    monkeypatch.setattr(attention, "MOST_COPIES", 16)
    assert_exact(model, batch, FastPath(attention.VARLEN))
    assert len(calls) == 2 * 2 + 2 * 3  # once more for each layer, to keep no copies of the keys


def test_the_model_is_left_as_it_was(tiny):
    model, batch = load(tiny()), random_batch(1)
    before = model(batch["input_ids"]).logits
    with pytest.raises(IndexError):
        path_for(model).predict(model, batch | {"input_ids": batch["input_ids"] + 1000})
    assert model.config._attn_implementation == "sdpa"
    assert model(batch["input_ids"]).logits.equal(before)
