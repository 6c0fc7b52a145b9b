"""The sampler of conversations, against the model's own forward pass."""

import pytest
import torch
import transformers

from core.engine.sampler import SampleRequest, SamplerLimits, Sampling
from core.engine.sampling.abilities import SamplerAbilities
from core.engine.turn_sampler import TurnRequest, TurnSampler
from tests.support.rig import further

NEW, PROMPT = 5, list(range(20, 50))


def converse(model, rewrites=False):
    """Three conversations from one prompt take three turns each, and start at different steps.

    Returns each turn's prompt and completion, and how many tokens were read as prompts.
    """
    limits = SamplerLimits(rows=3, longest_prompt=80, prefill_tokens=16)
    sampler = TurnSampler(model, Sampling(NEW, [], str), limits, lambda t: t, lambda _: None)
    prompts, turns, read = dict.fromkeys(range(3), PROMPT), [], []
    counts = dict.fromkeys(prompts, 0)

    def start(number):
        request = SampleRequest(prompts[number], (number, counts[number]))
        kept = len(prompts[number]) - 2 * rewrites
        with model.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: read.append(inputs[0].numel())
        ):
            sampler.start([TurnRequest(number, request, kept)])

    unstarted = list(prompts)
    while unstarted or not sampler.is_idle:
        if unstarted:
            start(unstarted.pop())
        for number, completion in sampler.step():
            turns.append((prompts[number], completion))
            counts[number] += 1
            history = prompts[number][:-2] if rewrites else prompts[number]
            prompts[number] = [*history, *completion.ids, 60, 61, 62 + number]
            if counts[number] < 3:
                unstarted.append(number)
    return turns, sum(read)


def assert_exact(model, turns):
    assert len(turns) == 9
    for prompt, completion in turns:
        logits = model(torch.tensor([prompt + completion.ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(dim=-1)[range(NEW), completion.ids]
        torch.testing.assert_close(torch.tensor(completion.log_probs), expected, atol=2e-4, rtol=0)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()


@pytest.mark.parametrize(
    "family", ["mistral", *map(further, ["qwen3.5", "gemma4-e2b", "gpt-oss-bf16"])]
)
def test_a_turn_reads_only_what_is_new_and_has_the_models_own_probabilities(
    family, tiny, published
):
    model = load(tiny(family) if family == "mistral" else published(family))
    turns, read = converse(model)
    assert_exact(model, turns)
    assert read == len(PROMPT) + 6 * (NEW + 3)


def test_the_end_of_a_prompt_may_be_dropped_from_the_next_without_reading_all_again(tiny):
    model = load(tiny())
    turns, read = converse(model, rewrites=True)
    assert_exact(model, turns)
    assert read == len(PROMPT) - 2 + 3 * 2 + 6 * (NEW + 3)


def test_a_model_that_the_slot_cache_cannot_serve_takes_turns_too(tiny, monkeypatch):
    monkeypatch.setattr(SamplerAbilities, "has_slots", lambda *_: False)
    model = load(tiny())
    assert_exact(model, converse(model)[0])
