"""Chat and predictions with images, against plain transformers."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from core.data.images.marks import key_of
from core.data.images.store import ImageStore
from core.data.token_file import read_tokens
from core.errors import TuneryError
from core.models import sources
from core.models.processor import load_processor
from core.planning.planner import make_plan
from core.protocol.chat import Question
from core.spec.chat import ChatRequest
from tests.support import predictions
from tests.support.images import asking, data_url, drawn, saved, zipped
from tests.support.serving import Desk

RED, BLUE = drawn("red", (96, 64)), drawn("blue", (96, 64))


def by_transformers(folder, picture):
    """Returns the text and log-probabilities of six greedy tokens."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = load_processor(sources.local(folder), tokenizer, model.config, None).processor
    asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Which?"}]}]
    text = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    inputs = processor(
        text=[text], images=[[picture]], add_special_tokens=False, return_tensors="pt"
    )
    output = model.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=6,
        output_logits=True,
        return_dict_in_generate=True,
    )
    ids = output.sequences[0, -len(output.logits) :]
    chosen = torch.cat(output.logits).log_softmax(-1).gather(1, ids[:, None])[:, 0]
    return tokenizer.decode(ids), chosen.tolist()


@pytest.mark.further
@pytest.mark.parametrize("family", ["qwen3.5", "gemma4-31b"])
def test_chat_and_predictions_answer_as_plain_transformers_does(
    rig, published, family, monkeypatch
):
    model, desk, answers = published(family), Desk(rig), []
    for picture in (RED, BLUE):
        text, log_probs = by_transformers(model, picture)
        asked = {"messages": [asking(picture, "Which?")], "max_tokens": 6}
        whole = desk.chat(model, **asked, separate_reasoning=False)
        assert whole == (text, pytest.approx(log_probs, abs=1e-4))
        answers.append((desk.chat(model, **asked)[0], log_probs))
    assert answers[0][1] != pytest.approx(answers[1][1], abs=1e-3)

    files = [data_url(RED), data_url(b"broken"), data_url(BLUE)]
    rows = [{"image": file, "question": "Which?", "completion": "none"} for file in files]
    shown, inputs = [], ImageStore.inputs
    monkeypatch.setattr(
        ImageStore, "inputs", lambda *given: shown.append(given[1]) or inputs(*given)
    )
    run = predictions.answer(predictions.prepare(rig, model, rows, data={"on_bad_row": "skip"}))
    assert set(shown) == {key_of(saved(RED)), key_of(saved(BLUE))}
    red, broken, blue = predictions.predicted(run)
    assert [red["answer"].strip(), blue["answer"].strip()] == [text.strip() for text, _ in answers]
    assert broken["error"].startswith("Line 2: An image is not") and red["image"] == files[0]
    wrong = json.loads((run.artifact("predictions") / "wrong.jsonl").read_text().split("\n")[0])
    assert wrong["prompt"] == "<image>Which?" and wrong["columns"]["image"] == "<image>"
    assert len(wrong["thumbnails"]) == 1


def test_unusable_images_are_refused_before_a_model_is_loaded(rig, tiny, published):
    desk = Desk(rig)
    assert desk.refusal(tiny(), messages=[asking(RED)]).code == "text_only_model"
    address = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    path = {"type": "image_url", "image_url": {"url": "a.png"}}
    for message, words in [
        (asking(b"broken"), "not a JPEG"),
        (asking(RED, "<|image_pad|>"), "own token for an image"),
        ({"role": "user", "content": [address]}, "not fetched"),
        ({"role": "user", "content": [path]}, "is a path"),
    ]:
        refusal = desk.refusal(published("qwen3.5"), messages=[message])
        assert refusal.param == "messages" and words in refusal.message


def test_the_memory_of_a_request_grows_with_its_image(rig, published):
    answerer, model = Desk(rig).answerer, str(published("qwen3.5"))

    def needed(*parts):
        request = ChatRequest(model=model, messages=[asking(*parts)])
        return answerer.prepare(Question(request=request)).memory_bytes["cpu"]

    pixels = 2 * 3 * 4 * 1024**2  # two frames of float32
    assert needed(drawn(size=(1024, 1024))) > needed("x" * 1024) + pixels


def test_only_images_may_make_a_request_large():
    ChatRequest(model="x", messages=[asking(bytes(2**21), "Which?")])
    with pytest.raises(TuneryError, match="Besides its images"):
        ChatRequest(model="x", messages=[asking(RED, "a" * 2**20)])


@pytest.mark.further
def test_a_job_trains_on_predictions_whose_images_came_as_paths(rig, published, tmp_path):
    """Two sources use one path for different images, and a row has two names for one."""
    model, red, blue = published("qwen3.5"), saved(RED), saved(BLUE)
    rows = 'photo,question\nnone.png,Which?\na.png,Which?\n"[""a.png"", ""b.png""]",Both?\n'
    zips = [zipped({"rows.csv": rows, "a.png": file, "b.png": blue}) for file in (red, blue)]
    data = {"eval": list(map(rig.file, zips)), "on_bad_row": "skip"}
    plain = {"chat_template_args": {"enable_thinking": False}}
    run = predictions.answer(predictions.prepare(rig, model, [], data=data, **plain))
    (output := tmp_path / "student").mkdir()
    data = {"train": {"predictions": "job-2"}, "eval_fraction": 0}
    task = rig.plan_task(model, data=data, output=output)
    make_plan(task.model_copy(update={"files": {"job-2": run.artifact("predictions")}}))
    shown = [
        [(output / "images" / span["key"]).read_bytes() for span in example["images"][0]]
        for example in read_tokens(output)["train"]
    ]
    assert shown == [[red], [red, blue], [blue], [blue, blue]]
