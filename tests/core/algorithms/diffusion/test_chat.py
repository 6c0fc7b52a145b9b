"""Chat with a diffusion model."""

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from core.models.unmasking import Unmasking, unmask
from core.spec.chat import ChatRequest
from tests.support.rig import Rig
from tests.support.serving import ASKED, Desk, as_trained

ALGORITHM = {"name": "diffusion", "eval_draws": 1, "sampler": {"block_size": 4, "steps": 4}}


@pytest.fixture(scope="module")
def shop(tmp_path_factory, model_root):
    return Rig(tmp_path_factory.mktemp("masked-chat"), [model_root])


@pytest.fixture(scope="module")
def run(shop, base):
    """Of a causal model, so its adapter needs the base changed and the embedding grown."""
    return shop.run(base("llama"), algorithm=ALGORITHM, training={"max_steps": 1})


def chat(desk, model, **fields):
    pieces, done = desk.ask(ChatRequest(model="x", messages=ASKED, **fields), model)
    return "".join(piece.text for piece in pieces), pieces[-1].finish_reason, done.completion_tokens


def by_the_export(folder, most=None, **changes):
    model, tokenizer = (
        auto.from_pretrained(folder) for auto in (AutoModelForCausalLM, AutoTokenizer)
    )
    prompt = tokenizer.apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"]
    settings = Unmasking.load(folder, **changes)
    ids = unmask(model, [prompt], settings)[0][:most]
    has_ended = ids[-1] in settings.stop_ids
    text = tokenizer.decode(ids[: len(ids) - has_ended])
    return text, "stop" if has_ended else "length", len(ids)


def test_a_job_its_checkpoint_and_its_folders_answer_as_the_export_does(shop, run, base):
    desk, merged = Desk(shop), run.artifact("merged")
    causal = desk.chat(base("llama"))
    for model in (run, as_trained(run, run.weights), merged, run.artifact("adapter")):
        assert chat(desk, model, temperature=0) == by_the_export(merged)
    assert desk.chat(base("llama")) == causal


def test_a_request_changes_the_sampler_and_cuts_the_answer(shop, run):
    desk, merged = Desk(shop), run.artifact("merged")
    changes = {"reply_length": 13, "steps": 7, "guidance": 2.0}
    changed = chat(desk, run, temperature=0, diffusion=changes)
    assert changed == by_the_export(merged, **changes) != by_the_export(merged)
    assert chat(desk, run, temperature=0, max_tokens=2) == by_the_export(merged, 2)
    assert chat(desk, run, seed=1) == chat(desk, run, seed=1) != chat(desk, run, seed=2)
    whole = chat(desk, run, seed=1)[0]
    stop = next(letter for letter in whole[1:] if letter.isascii() and letter != whole[0])
    assert chat(desk, run, seed=1, stop=stop)[:2] == (whole.partition(stop)[0], "stop")


def test_a_published_model_answers_untrained(shop, base):
    asked = {"temperature": 0, "diffusion": {"reply_length": 6}}
    assert chat(Desk(shop), base("llada"), **asked)[1:] == ("length", 6)


def test_settings_of_the_other_kind_of_model_are_refused(shop, run, base):
    assert Desk(shop).refusal(run, logprobs=True).param == "logprobs"
    assert Desk(shop).refusal(base("llama"), diffusion={"steps": 2}).param == "diffusion"
