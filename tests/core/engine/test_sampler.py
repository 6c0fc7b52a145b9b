import pytest
import torch
from transformers import AutoModelForCausalLM

from core.engine.sampler import Sampling, draw, sample, stream
from tests.support.tiny import FAMILIES

PROMPTS = [[0, 40, 41], list(range(50, 70)), [0, 40, 41], [9], [0, 40, 41]]
SEEDS = [(7, row) for row in range(len(PROMPTS))]


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_have_the_models_own_probabilities_whatever_is_beside_them(tiny, family):
    model = AutoModelForCausalLM.from_pretrained(tiny(family), attn_implementation="eager")
    sampling = Sampling(12, list(range(0, 340, 8)), str, temperature=0.7)
    together = sample(model, PROMPTS, SEEDS, sampling, prefill_tokens=21)
    assert len({len(one.ids) for one in together}) > 1
    assert len({tuple(one.ids) for one in together}) == 5
    for prompt, seed, one in zip(PROMPTS, SEEDS, together, strict=True):
        logits = model(torch.tensor([prompt + one.ids])).logits[0, len(prompt) - 1 : -1]
        expected = (logits / 0.7).log_softmax(-1)[range(len(one.ids)), one.ids]
        assert one.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
        assert [token % 8 == 0 for token in one.ids] == [False] * (len(one.ids) - 1) + [
            one.finished
        ]
        assert sample(model, [prompt], [seed], sampling, 1000)[0].ids == one.ids


def test_each_distinct_prompt_is_read_once_and_finished_rows_leave(tiny):
    model, shapes = AutoModelForCausalLM.from_pretrained(tiny()), []
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, ids: shapes.append(ids[0].shape)
    )
    found = sample(model, PROMPTS, SEEDS, Sampling(12, list(range(0, 340, 4)), str), 1000)
    assert shapes[0] == (3, 20)
    assert sum(rows for rows, _ in shapes[1:]) == sum(len(one.ids) - 1 for one in found)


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


def test_temperature_0_is_greedy_and_a_stream_grows_a_token_at_a_time(tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    steps = stream(model, PROMPTS[:1], SEEDS[:1], Sampling(6, [], str, temperature=0), 1000)
    grown = [list(completion.ids) for [completion] in steps]
    greedy = model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=6, eos_token_id=None)
    assert grown == [greedy[0, 3 : 4 + count].tolist() for count in range(6)]
