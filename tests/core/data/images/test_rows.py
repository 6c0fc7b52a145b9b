"""The ways in which rows give their images."""

import base64
import json

import pytest

from core.data import limits
from core.data.example import BadRow, Row
from core.data.images.marks import key_of, keys_in, shown
from core.data.prepare import in_batches
from core.data.shapes import to_examples
from core.errors import TuneryError
from core.spec.data import DataSpec
from tests.support.images import asking, data_url, drawn, saved
from tests.support.rows import assistant, convert, one, system, user

RED, BLUE = saved(drawn("red")), saved(drawn("blue"))
URL, OTHER = data_url(RED), data_url(BLUE)
BARE = base64.b64encode(RED).decode()
IMAGE, TEXT, SAID = {"type": "image"}, {"type": "text", "text": "What?"}, assistant("red")


def chat(*parts, **columns):
    return {"messages": [user(list(parts)), SAID], **columns}


def seen(example):
    """Returns the texts of an example's turns, and its images' files in order."""
    files = [example.images[key].content for key in keys_in(example.turns)]
    return [shown(turn["content"]) for turn in example.turns], files


FORMS = {
    "openai": chat({"type": "image_url", "image_url": {"url": URL, "detail": "auto"}}, TEXT),
    "openai, bare": chat({"type": "image_url", "image_url": URL}, TEXT),
    "responses": chat({"type": "input_image", "image_url": URL}, TEXT),
    "anthropic": chat(IMAGE | {"source": {"type": "base64", "data": BARE}}, TEXT),
    "gemini": chat({"inlineData": {"mimeType": "image/png", "data": BARE}}, {"text": "What?"}),
    "bedrock": chat({"image": {"format": "png", "source": {"bytes": BARE}}}, {"text": "What?"}),
    "ollama": {"messages": [user("What?", images=[BARE]), SAID]},
    "qwen": chat(IMAGE | {"image": URL}, TEXT),
    "trl": chat(IMAGE | {"text": None}, TEXT, images=[URL]),
    "arrow": chat(IMAGE, TEXT, image={"bytes": URL, "path": "red.png"}),
    "marker": {"messages": [user("<image>What?"), SAID], "images": [URL]},
    "llava": {
        "image": URL,
        "conversations": [
            {"from": "human", "value": "<image>What?"},
            {"from": "gpt", "value": "red"},
        ],
    },
    "no marker": {"image": URL, "question": "What?", "answer": "red"},
    "list in a cell": {"images": json.dumps([URL]), "question": "What?", "answer": "red"},
    "another name": {"scan": URL, "question": "What?", "answer": "red"},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_example(form):
    example = one(FORMS[form])
    assert seen(example) == (["<image>What?", "red"], [RED])
    assert list(example.images) == [key_of(RED)] and not example.unused


def test_images_go_to_their_places_in_order():
    turns = [user("A <image> B"), assistant("Write <image>."), user("<image>"), SAID]
    texts = ["A <image> B", "Write <image>.", "<image>", "red"]
    assert seen(one({"messages": turns, "images": [URL, OTHER]})) == (texts, [RED, BLUE])
    indexed = chat(IMAGE | {"index": 1}, IMAGE | {"index": 0}, images=[URL, OTHER])
    assert seen(one(indexed))[1] == [BLUE, RED]


def test_pairs_share_their_prompts_image():
    for asked, columns in [(asking(RED, "What?"), {}), (user([IMAGE, TEXT]), {"images": [URL]})]:
        pair = one({"chosen": [asked, SAID], "rejected": [asked, assistant("blue")]} | columns)
        assert seen(pair) == (["<image>What?", "red", "blue"], [RED]) and not pair.unused


def test_a_table_of_captions_needs_no_prompt_column():
    row = {"id": 7, "image": URL, "text": "red"}
    assert seen(one(row))[0] == ["<image>", "red"]
    assert seen(one(row, prompt_template="Describe it."))[0] == ["<image>Describe it.", "red"]
    assert seen(one(row, prompt_template="See {image}."))[0] == ["See <image>.", "red"]
    assert "empty" in convert(row, row | {"image": ""})[1].reason
    with pytest.raises(TuneryError, match="which column"):
        convert(row | {"label": "warm"})
    with pytest.raises(TuneryError, match='"prompt": "Frage"'):
        convert({"image": URL, "Frage": "Was?", "answer": "rot"})


def test_rows_with_and_without_images_mix():
    row = {"question": "What?", "answer": "red"}
    rows = [row | {"image": URL, "images": None}, row, row | {"image": None, "images": [OTHER]}]
    assert [seen(example)[1] for example in convert(*rows)] == [[RED], [], [BLUE]]
    assert seen(convert(*[row] * 100, row | {"image": URL})[-1])[1] == [RED]


def test_an_image_column_can_be_left_out():
    row = {"q": "What is <image>?", "a": "A tag.", "image": "https://example.com/a.png"}
    for columns in ({"prompt": "q", "completion": "a"}, {"images": ""}):
        example = one(row, columns=columns)
        assert not example.images and [piece.path for piece in example.unused] == [("image",)]


def test_other_columns_do_not_turn_text_into_images():
    row = {"question": "What?", "answer": "red", "video_url": "https://example.com/a"}
    assert not one(row | {"extra": {"data": "text", "path": "a.png"}}).images
    rows, data = [Row(1, row | {"avatar": URL})], DataSpec(train="file")
    [for_a_text_model] = to_examples(rows, data, print, takes_images=False)
    assert not for_a_text_model.images and ("avatar",) in [p.path for p in for_a_text_model.unused]


FAULTS = {
    "address": (chat(TEXT, image="https://example.com/a.png"), "web addresses are not fetched"),
    "path": (chat(TEXT, image="a.png"), "no files came"),
    "too few": (chat(IMAGE, IMAGE, images=[URL]), "2 images, and the row gives 1"),
    "too many": (chat(IMAGE, images=[URL, OTHER]), "1 images, and the row gives 2"),
    "none": (chat(IMAGE), "gives 0"),
    "blank cell": ({"question": "<image>?", "answer": "a", "image": ""}, "gives 0"),
    "base64": (chat(TEXT, image="data:image/png;base64,@@"), "not valid base64"),
    "number": (chat(TEXT, image=7), "must be a data URL or a path"),
    "assistant": ({"messages": [user("Draw"), asking(RED) | {"role": "assistant"}]}, "assistant's"),
    "system": ({"messages": [system(asking(RED)["content"]), user("A"), SAID]}, "system's turn"),
    "limit": (chat(TEXT, images=[URL] * 101), "limit of 100 images"),
    "audio part": (chat({"type": "input_audio", "input_audio": {"data": "AA"}}), "holds audio"),
    "video part": (chat({"type": "video_url", "video_url": {"url": "a"}}), "holds video"),
    "video file": (chat(TEXT, image="a.mp4"), "holds video"),
    "audio data": (chat({"inlineData": {"mimeType": "audio/wav", "data": "AA"}}), "holds audio"),
    "video column": (chat(TEXT, videos=["a.mp4"]), "has video in 'videos'"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_make_a_bad_row_that_names_them(fault):
    row, words = FAULTS[fault]
    [bad] = convert(row)
    assert isinstance(bad, BadRow) and words in bad.reason


def test_a_large_image_is_refused_before_it_is_decoded(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", len(RED) - 1)
    assert "larger than the limit" in convert(chat(TEXT, image=URL))[0].reason


def test_few_rows_are_held_at_once_if_their_images_are_large():
    fields = {"image": data_url(bytes(4 * limits.MIB)), "question": "What?", "answer": "red"}
    rows = (Row(line, fields) for line in range(1, 1000))
    batch = next(in_batches(to_examples(rows, DataSpec(train="file"), print)))
    assert len(batch) == 4 and next(rows).line < 10
    assert batch[0].columns["image"] == "<image>"
