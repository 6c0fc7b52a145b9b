from dataclasses import replace
from itertools import count, islice
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    BloomConfig,
    FalconMambaConfig,
    Llama4TextConfig,
    MiniMaxConfig,
    Qwen2Config,
)

from core.engine import sampler
from core.engine.kernel_choice import KernelChoice, Kernels
from core.engine.sampler import (
    SampleRequest,
    SamplerLimits,
    Sampling,
    as_finished,
    draw,
    sample,
    stream,
)
from core.engine.sampling import attention, stand_ins
from core.engine.sampling.cache import SlotCache
from tests.support.sampling import PROMPTS, SEEDS, UNEQUAL, gap_from_forward_pass, load
from tests.support.tiny import FAMILIES, SIZES


def check_against_the_model(model):
    """Returns the notices. Rows replace one another, and the long prompt is read in pieces."""
    notices = []
    found = sample(model, PROMPTS, SEEDS, UNEQUAL, 32, at_once=3, notify=notices.append)
    assert len({len(one.ids) for one in found}) > 1
    assert gap_from_forward_pass(model, PROMPTS, found, UNEQUAL.temperature) < 1e-4
    for one in found:
        stops = [token in UNEQUAL.stop_ids for token in one.ids]
        assert stops == [False] * (len(one.ids) - 1) + [one.finished]
        assert one.finished or len(one.ids) == UNEQUAL.max_new_tokens
    together = sample(model, PROMPTS, SEEDS, UNEQUAL, 1000, notify=notices.append)
    assert [one.ids for one in together] == [one.ids for one in found]
    assert sample(model, PROMPTS[2:3], SEEDS[2:3], UNEQUAL, 1000)[0].ids == found[2].ids
    return notices


def inputs_of(model):
    shapes = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape)))
    return shapes


@pytest.fixture
def probed(tiny):
    model = load(tiny())
    sample(model, [[9, 10]], [(0,)], Sampling(1, [], str), 1)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_have_the_models_own_probabilities_whatever_is_beside_them(tiny, family):
    assert check_against_the_model(load(tiny(family), attn_implementation="eager")) == []


@pytest.mark.parametrize(
    "family",
    [
        *["qwen3.5", "gemma4-e2b", "gpt-oss-bf16"],
        *[
            pytest.param(name, marks=pytest.mark.further)
            for name in ("qwen3.6-moe", "gemma4-31b", "gemma3", "lfm2.5", "nemotron3")
        ],
    ],
)
def test_windows_sinks_shared_keys_and_recurrent_states_are_served(published, family):
    model = load(published(family))
    with torch.no_grad():  # As they are first set, attention is almost even and sinks are near 0.
        for name, weight in model.named_parameters():
            if any(part in name for part in ("sinks", "q_proj", "k_proj", "in_proj", "conv")):
                weight.normal_(std=0.2, generator=torch.Generator().manual_seed(0))
    assert check_against_the_model(model) == []
    [ours] = sample(model, PROMPTS[1:2], SEEDS[:1], Sampling(20, [], str, temperature=0), 1000)
    settings = {"max_new_tokens": 20, "eos_token_id": None, "do_sample": False}
    theirs = model.generate(torch.tensor(PROMPTS[1:2]), **settings)
    assert ours.ids == theirs[0, len(PROMPTS[1]) :].tolist()


def test_chunked_attention_is_served():
    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 340, "head_dim": 16, "intermediate_size_mlp": 32}
    config = Llama4TextConfig(**sizes, attention_chunk_size=8, num_local_experts=2)
    assert check_against_the_model(AutoModelForCausalLM.from_config(config).eval()) == []


def test_an_adapter_takes_part_and_the_model_keeps_its_own_attention(tiny):
    torch.manual_seed(0)
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(load(tiny()), config).eval()
    assert check_against_the_model(model) == []
    for _ in stream(model, PROMPTS, SEEDS, Sampling(3, [], str), 1000):
        assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("room, count", [(2**30, 8), (2 * 4 * 96 * 128, 2)], ids=["all", "some"])
def test_packed_weights_follow_the_adapter_and_leave_the_model_as_it_was(monkeypatch, room, count):
    choice = KernelChoice(float32=Kernels(many_rows="torch", few_rows="onednn_packed"))
    packed = Mock(wraps=stand_ins.pack)
    monkeypatch.setattr(stand_ins, "kernels_in_use", lambda: choice)
    monkeypatch.setattr(stand_ins, "MOST_PACKED_BYTES", room)
    monkeypatch.setattr(stand_ins, "pack", packed)
    torch.manual_seed(0)
    sizes = {"hidden_size": 96, "intermediate_size": 128, "num_hidden_layers": 1}
    config = Qwen2Config(**sizes, vocab_size=340, num_attention_heads=2, num_key_value_heads=2)
    lora = LoraConfig(target_modules=["q_proj", "v_proj", "up_proj"], lora_alpha=32)
    model = get_peft_model(AutoModelForCausalLM.from_config(config), lora).eval()
    prompts, seeds, notices = [*PROMPTS, [8]], [*SEEDS, (8,)], []
    for _ in range(2):  # as if an update had come between two rollouts
        for name, weight in model.named_parameters():
            if "lora_B" in name or "bias" in name:
                weight.data.normal_(std=0.2)
        found = sample(model, prompts, seeds, UNEQUAL, 64, notify=notices.append)
        assert not any("forward" in vars(module) for module in model.modules())
        assert gap_from_forward_pass(model, prompts, found, UNEQUAL.temperature) < 1e-4
    assert notices == [] and packed.call_count == 2 * count


def test_a_model_with_attention_of_its_own_takes_the_plain_path_and_says_so_once():
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(BloomConfig(vocab_size=340, n_head=4)).eval()
    [notice] = check_against_the_model(model)
    assert "attention interface" in notice and "plain path" in notice


def test_a_model_that_forgets_its_state_between_pieces_has_its_prompts_read_whole():
    torch.manual_seed(0)
    config = FalconMambaConfig(vocab_size=340, hidden_size=32, num_hidden_layers=2)
    [notice] = check_against_the_model(AutoModelForCausalLM.from_config(config).eval())
    assert "reads this model's prompts whole" in notice


def test_a_rotary_embedding_that_depends_on_the_longest_row_is_named_once(tiny):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model, notices = load(tiny(), rope_parameters=rope, max_position_embeddings=16), []
    for tokens, expected in ((15, 0), (16, 1), (17, 1)):
        sample(model, [[9]], [(0,)], Sampling(tokens, [], str), 8, notify=notices.append)
        assert len(notices) == expected
    assert "Past 16 tokens" in notices[0]


def test_a_model_whose_cache_cannot_be_reordered_writes_one_completion_at_a_time():
    torch.manual_seed(0)
    config = MiniMaxConfig(**SIZES, vocab_size=340, head_dim=16, num_local_experts=2)
    plain, alone = check_against_the_model(AutoModelForCausalLM.from_config(config).eval())
    assert "MiniMaxCache" in plain and "one at a time" in alone


def test_a_model_that_caches_compressed_keys_takes_the_plain_path(published):
    [notice] = check_against_the_model(load(published("glm4.7-flash")))
    assert "changes its keys or values" in notice


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_probe_passes_rounding_and_finds_attention_that_is_wrong(tiny, monkeypatch, dtype):
    notices = []
    sample(load(tiny(), dtype=dtype), [[9]], [(0,)], UNEQUAL, 8, notify=notices.append)
    assert notices == []
    right = attention._by_group
    monkeypatch.setattr(attention, "_by_group", lambda *inputs: right(*inputs).flip(0))
    model = load(tiny(), dtype=dtype)
    found = sample(model, PROMPTS, SEEDS, UNEQUAL, 1000, notify=notices.append)
    assert "on a probe its logits differ" in notices[0]
    assert gap_from_forward_pass(model, PROMPTS, found, UNEQUAL.temperature) < 0.2


def test_each_distinct_prompt_is_read_and_stored_once_and_finished_rows_leave(probed, monkeypatch):
    shapes, stored, store = inputs_of(probed), [], SlotCache.store_prompt

    def record(cache, *where, **options):
        store(cache, *where, **options)
        stored.append(cache.attention[0].prompt_keys)

    monkeypatch.setattr(SlotCache, "store_prompt", record)
    found = sample(probed, PROMPTS, SEEDS, UNEQUAL, 1000)
    assert [shape for shape in shapes if shape[1] > 1] == [(1, 40), (3, 13)]
    assert sum(rows for rows, width in shapes if width == 1) == sum(len(c.ids) - 1 for c in found)
    assert len(stored) == len(stored[0]) == 4 and all(keys is stored[0] for keys in stored)


def test_a_finished_row_is_replaced_before_the_next_step(probed):
    lengths, shapes = [13, 3, 4, 2, 5, 3], inputs_of(probed)
    requests = [SampleRequest([9, 10, 11 + at], (at,), most) for at, most in enumerate(lengths)]
    found = list(as_finished(probed, requests, Sampling(20, [], str), SamplerLimits(2, 3, 100)))
    assert [(at, len(one.ids)) for at, one in found][:4] == [(1, 3), (2, 4), (3, 2), (4, 5)]
    # The short ones follow one another beside the long one, and no step has a slot free.
    assert [shape for shape in shapes if shape[1] == 1] == [(2, 1)] * 12


def test_an_endless_stream_is_read_only_as_far_as_is_needed(probed):
    taken = count()
    requests = (SampleRequest(PROMPTS[at % 7], SEEDS[at % 7]) for at in taken)
    found = dict(islice(as_finished(probed, requests, UNEQUAL, SamplerLimits(3, 40, 64)), 20))
    assert next(taken) <= 20 + 3 * 3
    expected = sample(probed, PROMPTS, SEEDS, UNEQUAL, 1000)
    assert all(one.ids == expected[at % 7].ids for at, one in found.items())


def test_no_requests_give_nothing_and_a_prompt_past_the_limit_is_refused(probed):
    assert sample(probed, [], [], UNEQUAL, 8) == []
    assert list(as_finished(probed, [], UNEQUAL, SamplerLimits(2, 3, 8))) == []
    with pytest.raises(ValueError, match=r"prompt of 4 tokens.*1 to 3"):
        list(as_finished(probed, [SampleRequest([1] * 4, (0,))], UNEQUAL, SamplerLimits(2, 3, 8)))


def test_a_row_that_overflows_does_not_spoil_the_next_in_its_slot(probed):
    sampling = replace(UNEQUAL, stop_ids=[], max_new_tokens=6, temperature=0)
    prompts = [[3, 4, 5, 6, 7], [20, 21, 22, 23], [30, 31]]
    requests = [SampleRequest(p, (0,), most) for p, most in zip(prompts, (3, 6, 6), strict=True)]
    expected = sample(probed, prompts[1:], SEEDS[:2], sampling, 5)
    probed.get_input_embeddings().weight.data[7] = torch.nan
    found = dict(as_finished(probed, requests, sampling, SamplerLimits(2, 5, 5)))
    assert torch.tensor(found[0].log_probs).isnan().all()
    for at in (1, 2):
        assert found[at].log_probs == pytest.approx(expected[at - 1].log_probs, abs=1e-5)


@pytest.mark.parametrize(
    "top_k, top_p, expected",
    [
        (0, 1.0, [0.1, 0.4, 0.0, 0.3, 0.2]),
        (2, 1.0, [0, 4 / 7, 0, 3 / 7, 0]),
        (0, 0.75, [0, 4 / 9, 0, 3 / 9, 2 / 9]),
        (3, 0.75, [0, 4 / 7, 0, 3 / 7, 0]),  # top-p is of what top-k leaves, as in transformers
        (99, 1e-6, [0, 1, 0, 0, 0]),
    ],
)
def test_draws_follow_the_distribution_that_top_k_and_top_p_leave(top_k, top_p, expected):
    log_probs = torch.tensor([0.1, 0.4, 0.0, 0.3, 0.2]).log().expand(1000, 5)
    tokens = draw(log_probs, torch.arange(1000, dtype=torch.float64) / 1000, top_k, top_p)
    assert (tokens.bincount(minlength=5) / 1000).tolist() == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("vocabulary", [257, 1000, 1024])
def test_a_draw_by_blocks_picks_the_token_that_a_running_sum_would(vocabulary):
    random = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(200, vocabulary, generator=random)
    log_probs = logits.index_fill(1, torch.arange(0, vocabulary, 3), -torch.inf).log_softmax(dim=1)
    uniform = torch.rand(200, dtype=torch.float64, generator=random)
    uniform[0] = 0
    expected = (log_probs.double().exp().cumsum(dim=1) <= uniform[:, None]).sum(dim=1)
    assert draw(log_probs, uniform, 0, 1).equal(expected)


@pytest.mark.parametrize("top_p", [0.3, 0.99])
def test_top_p_draws_the_same_whether_or_not_the_likeliest_tokens_are_enough(monkeypatch, top_p):
    log_probs = torch.linspace(0, 8, 50).log_softmax(dim=0).expand(200, 50)
    uniform = torch.arange(200, dtype=torch.float64) / 200
    expected = draw(log_probs, uniform, 0, top_p)
    monkeypatch.setattr(sampler, "LIKELIEST", 8)
    assert draw(log_probs, uniform, 0, top_p).equal(expected)


def test_temperature_0_is_greedy_and_a_stream_grows_a_token_at_a_time(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    steps = stream(model, PROMPTS[:1], SEEDS[:1], Sampling(6, [], str, temperature=0), 1000)
    grown = [list(completion.ids) for [completion] in steps]
    greedy = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=6, eos_token_id=None)
    assert grown == [greedy[0, 3 : 4 + count].tolist() for count in range(6)]
