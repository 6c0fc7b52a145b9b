"""The diffusion sampler, on a random model and on ones that have learnt their rows by heart."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from core.models import sources
from core.models.loading import load_base
from core.models.unmasking import Unmasking, logits_at, unmask, unmask_in_steps
from tests.support.diffusion_checkpoints import MASK_ID

PROMPTS = [[5, 9, 40], [7, 8, 100, 31, 12, 77]]
SETTINGS = Unmasking(MASK_ID, False, stop_ids=[1], context=None, reply_length=10, block_size=4)
BY_HEART = {"red": "cat runs", "green": "dog sleeps today", "blue": "bird"}


@pytest.fixture(scope="module")
def model(base):
    source = sources.local(base("llada"))
    return load_base(source, dtype="float32", device="cpu", attention="sdpa", head="masks")


def passes_of(model, prompt, settings, seed=0):
    """The ids that the model was shown in each pass, and the reply."""
    shown = []

    def spy(_model, _args, kwargs):
        shown.append(kwargs["input_ids"][0].tolist())

    with model.register_forward_pre_hook(spy, with_kwargs=True):
        return shown, unmask(model, [prompt], settings, [seed])[0]


@pytest.mark.parametrize("family", ["modernbert", "dream"])
@pytest.mark.further
def test_a_model_gives_back_the_rows_it_has_memorised_and_stops(rig, base, family):
    rows = [{"prompt": f"Say {word}.", "completion": reply} for word, reply in BY_HEART.items()]
    training = {"max_steps": 150, "batch_size": 12, "learning_rate": 5e-3}
    run = rig.run(
        base(family),
        rows * 4,
        algorithm="diffusion",
        lora=None,
        data={"eval_fraction": 0},
        training=training,
    )
    folder = run.artifact("merged")
    loader = AutoModelForCausalLM if family == "dream" else AutoModelForMaskedLM
    model, tokenizer = loader.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    asked = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    prompts = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    settings = Unmasking.load(folder)
    assert settings.shift_logits == (family == "dream")
    for changes in ({}, {"steps": 2, "block_size": 4}, {"order": "random"}):
        replies = unmask(model, prompts, replace(settings, **changes), [0, 1, 2])
        assert [tokenizer.decode(reply[:-1]) for reply in replies] == list(BY_HEART.values())
        assert {reply[-1] for reply in replies} == {run.plan.vocabulary.stop_ids[0]}
    # Told of no stop token, it goes on into the fill.
    [whole] = unmask(model, prompts[2:], replace(settings, stop_ids=[0]))
    assert len(whole) == settings.reply_length and whole[-1] == tokenizer.eos_token_id


@pytest.mark.parametrize("shift, guidance", [(False, 0), (True, 0), (False, 1.5)])
def test_each_step_fixes_the_most_confident_token_of_its_block(model, shift, guidance):
    prompt = PROMPTS[0]
    ids = torch.tensor(prompt + [MASK_ID] * 10)
    for step in range(10):
        logits = model(ids[None]).logits[0]
        blind = model(torch.cat([torch.full([3], MASK_ID), ids[3:]])[None]).logits[0]
        logits = (blind + (1 + guidance) * (logits - blind)).roll(int(shift), 0)
        confidence, tokens = logits.index_fill(1, torch.tensor(MASK_ID), -1e9).softmax(-1).max(-1)
        is_open = (ids == MASK_ID) & (torch.arange(13) < 3 + 4 * (step // 4 + 1))
        best = (confidence * is_open).argmax()
        ids[best] = tokens[best]
    settings = replace(SETTINGS, shift_logits=shift, guidance=guidance, stop_ids=[351])
    assert 351 not in ids and unmask(model, [prompt], settings) == [ids[3:].tolist()]


@pytest.mark.parametrize(
    "steps, masks_left",
    [(None, range(10, 0, -1)), (99, range(10, 0, -1)), (5, [10, 8, 6, 4, 2]), (1, [10, 6, 2])],
)
def test_steps_are_shared_among_the_blocks(model, steps, masks_left):
    shown, reply = passes_of(model, PROMPTS[0], replace(SETTINGS, steps=steps))
    assert [ids.count(MASK_ID) for ids in shown] == list(masks_left)
    assert len(reply) == 10 and MASK_ID not in reply


def test_a_stop_token_waits_however_sure_it_is(model):
    def sure_of_the_end(_head, _inputs, logits):
        logits[0, -1, 1] = 100

    with model.lm_head.register_forward_hook(sure_of_the_end):
        for stops_last in (True, False):
            settings = replace(SETTINGS, block_size=10, stops_last=stops_last)
            shown, _ = passes_of(model, PROMPTS[0], settings)
            assert (shown[1][-1] == 1) != stops_last


def test_a_row_depends_on_its_seed_and_not_on_its_neighbours(model):
    for changes in ({"temperature": 1.0}, {"order": "random"}):
        settings = replace(SETTINGS, **changes)
        together = unmask(model, PROMPTS, settings, [1, 2])
        assert together == [unmask(model, [PROMPTS[n]], settings, [n + 1])[0] for n in range(2)]
        assert together != unmask(model, PROMPTS, settings, [3, 4])


def test_temperature_and_its_cuts_shape_the_draws(model):
    one = replace(SETTINGS, reply_length=1, temperature=0.3)
    logits = model(torch.tensor([PROMPTS[0] + [MASK_ID]])).logits[0, -1]
    probs, likeliest = (logits / 0.3).softmax(dim=-1).topk(2)

    def draws(**changes):
        replies = unmask(model, PROMPTS[:1] * 600, replace(one, **changes), list(range(600)))
        return [reply[0] for reply in replies]

    assert draws().count(likeliest[0]) / 600 == pytest.approx(probs[0].item(), abs=0.07)
    assert set(draws(top_k=2)) == set(likeliest.tolist())
    assert set(draws(top_p=probs[0].item() / 2)) == {likeliest[0].item()}


def test_a_reply_grows_from_the_left_and_ends_at_a_stop_or_the_context(model):
    states = [state[0] for state in unmask_in_steps(model, PROMPTS[:1], SETTINGS)]
    assert all(state == states[-1][: len(state)] for state in states)
    shown, reply = passes_of(model, PROMPTS[0], replace(SETTINGS, stop_ids=[states[-1][0]]))
    assert reply == states[-1][:1] and len(shown) <= 4
    assert [*map(len, unmask(model, PROMPTS, replace(SETTINGS, context=8)))] == [5, 2]
    with pytest.raises(ValueError, match="leave room"):
        unmask(model, PROMPTS, replace(SETTINGS, context=6))


def test_the_head_sees_only_the_positions_that_are_asked_for(model):
    ids = torch.tensor([PROMPTS[1], PROMPTS[1][::-1]])
    wanted, sizes = (ids % 2 == 1) & (torch.arange(6) > 0), []
    with model.lm_head.register_forward_hook(lambda *call: sizes.append(call[2].shape[:2].numel())):
        logits = logits_at(model, ids, torch.ones_like(ids), wanted, True)
    assert sizes == [wanted.sum()]
    torch.testing.assert_close(logits, model(ids).logits[:, :-1][wanted[:, 1:]])
