"""Plans of rows with images, against what the models' own processors make of the same rows."""

import base64
import io
import json
from types import SimpleNamespace

import pytest
import transformers
from PIL import Image

from core.data.measured import PROMPTS
from core.data.token_file import read_tokens
from core.errors import TuneryError
from core.models.processor import ImageProcessor
from core.workspace.job import Job
from tests.support.images import asking, data_url, drawn, image_row
from tests.support.rig import further

RED, BLUE, TALL = drawn("red"), drawn("blue"), drawn("green", (40, 120))
ALL_TRAINED = {"eval_fraction": 0}
LONG = {"max_length": 4096}


def saying(text):
    return {"role": "assistant", "content": text}


def examples_of(run, source="train", folder=""):
    return list(read_tokens(run.task.prepared / folder)[source])


@pytest.mark.parametrize(
    "family", ["qwen3.5", further("gemma4-e2b"), further("ministral3-bf16"), further("gemma3")]
)
def test_tokens_and_pixels_are_those_of_the_processor(rig, published, family):
    turns = [asking("Is ", RED, " like ", TALL, "?"), saying("no"), asking(BLUE, "And this?")]
    rows = [{"messages": [*turns, saying("blue")]}]
    run = rig.prepare(published(family), rows, data=ALL_TRAINED, training=LONG)
    job = Job(run.task)
    [example] = examples_of(run)
    ids, trained, spans = (example[name][-1] for name in ("input_ids", "trained", "images"))

    def with_image_parts(turn):
        parts = turn["content"]
        if turn["role"] == "user":
            parts = [p if p["type"] == "text" else {"type": "image"} for p in parts]
        return turn | {"content": parts}

    text = job.tokenizer.apply_chat_template(
        list(map(with_image_parts, turns)), add_generation_prompt=True, tokenize=False
    )
    processor = job.images.processor
    whole = processor.processor(text=[text], images=[[RED, TALL, BLUE]], add_special_tokens=False)
    expected = list(map(int, whole["input_ids"][0]))
    assert ids[: len(expected)] == expected and all(trained[len(expected) :])
    pictures = [job.images.picture(span["key"]).tobytes() for span in spans]
    assert pictures == [each.tobytes() for each in (RED, TALL, BLUE)]
    slots = [ids[span["start"] : span["end"]].count(processor.slot_id) for span in spans]
    assert sum(slots) == ids.count(processor.slot_id) == run.plan.images.tokens
    assert (run.plan.images.count, run.plan.images.most_tokens) == (3, max(slots))
    assert "pixel_values" in job.images.inputs(spans[0]["key"])
    swapped = job.images.picture(job.images.in_size_of(spans[0]["key"], spans[1]["key"]))
    assert swapped.size == TALL.size and swapped.getpixel((1, 1)) == (255, 0, 0)


def test_rows_are_told_apart_by_their_images(rig, published):
    pictures = [drawn((shade, 0, 0)) for shade in range(0, 240, 12)]
    rows = [image_row(picture) for picture in [*pictures, *pictures[:2]]]
    run = rig.prepare(published("qwen3.5"), rows, data={"eval_fraction": 0.2})
    plan = run.plan
    assert (plan.rows.eval, plan.rows.eval_overlap, plan.images.distinct) == (4, 0, 20)
    trained, held_out = (
        [example["images"][0][0]["key"] for example in examples_of(run, source)]
        for source in ("train", "eval")
    )
    assert not set(trained) & set(held_out)
    assert plan.rows.duplicates == len(trained) - len(set(trained)) <= 2
    assert len(list((run.task.prepared / "images").iterdir())) == 20

    prompts = examples_of(run, "eval", PROMPTS)
    assert {prompt["images"][0][0]["key"] for prompt in prompts} == set(held_out)
    about = json.loads(prompts[0]["about"])
    assert about["messages"] == [{"role": "user", "content": "<image>Which colour?"}]
    assert "base64" not in prompts[0]["about"]

    [shown] = [span.image for span in plan.preview[0].spans if span.image]
    thumbnail = Image.open(io.BytesIO(base64.b64decode(shown.thumbnail.partition(",")[2])))
    assert thumbnail.size == (shown.width, shown.height) == (64, 48)


def test_an_image_is_never_cut_through(rig, published):
    small, large = drawn("red", (64, 64)), drawn("blue", (640, 640))
    rows = [
        {"messages": [asking(small, "A?"), saying("a"), asking(large, "B?"), saying("b")]},
        image_row(large),
    ]
    run = rig.prepare(published("qwen3.5"), rows, data=ALL_TRAINED, training={"max_length": 128})
    [example] = examples_of(run)
    [ids], [[span]] = example["input_ids"], example["images"]
    assert ids.count(ids[span["start"]]) == span["end"] - span["start"] == 4
    assert run.plan.truncation.rows == 2 and run.plan.rejections[0].lines == [2]
    assert "data.max_image_side" in [fix.field for fix in run.plan.fixes]

    bounded = rig.plan(published("qwen3.5"), rows, data=ALL_TRAINED | {"max_image_side": 96})
    assert (bounded.images.largest, bounded.images.most_tokens) == ((96, 96), 9)


def test_a_bad_image_is_a_bad_row_with_its_line(rig, published):
    rows = [
        image_row(RED),
        image_row(b"not an image"),
        image_row(drawn("red", (1000, 2))),
        image_row(RED, "What is <|image_pad|>?"),
        {"messages": [asking("Only <|image_pad|>"), saying("text")]},
    ]
    plan = rig.plan(published("qwen3.5"), rows, data=ALL_TRAINED | {"on_bad_row": "skip"})
    assert [each.lines for each in plan.rejections] == [[2], [3], [4, 5]]
    for rejection, words in zip(
        plan.rejections, ["not a JPEG", "1000 x 2", "own token"], strict=True
    ):
        assert words in rejection.reason


def test_a_marker_without_an_image_is_warned_of(rig, tiny):
    plan = rig.plan(tiny(), [{"prompt": "<image>Which?", "completion": "red", "file": "a.png"}])
    assert any("no image goes with it" in warning for warning in plan.warnings)


@pytest.mark.parametrize(
    ("kind", "own", "expected"),
    [
        (
            "Idefics3",
            {"size": {"longest_edge": 2048}, "max_image_size": {"longest_edge": 256}},
            (1, 5),
        ),
        (
            "Qwen2VL",
            {"patch_size": 16, "size": {"shortest_edge": 2**20, "longest_edge": 2**24}},
            (1024, 1536),
        ),
        ("Gemma4", {}, (1, 70 * 9)),
    ],
)
def test_the_bound_keeps_a_processor_from_enlarging_the_image(kind, own, expected):
    images = getattr(transformers, f"{kind}ImageProcessorPil")(**own)
    whole = SimpleNamespace(image_processor=images, image_token="<image>")
    settings = ImageProcessor(whole, 0, max_side=512).settings
    made = images([drawn(size=(512, 512))], return_tensors="pt", **settings)
    assert made["pixel_values"].shape[:2] == expected


def test_jobs_that_cannot_take_images_refuse_them(rig, tiny, published):
    rows = [{"image": data_url(RED), "prompt": "Which?", "chosen": "red", "rejected": "blue"}]
    with pytest.raises(TuneryError, match=r"line 1 has an image.*cannot read images") as refusal:
        rig.plan(tiny(), rows)
    assert (refusal.value.code, refusal.value.param) == ("text_only_model", "model")
    with pytest.raises(TuneryError, match="does not write images"):
        rig.plan(published("qwen3.5"), rows, chat_template="chatml")
    with pytest.raises(TuneryError, match="can take images"):
        rig.plan(published("qwen3.5"), rows, algorithm="reward")

    labelled = [
        {"image": data_url(RED), "label": "red"},
        {"image": data_url(BLUE), "label": "blue"},
    ]
    with pytest.raises(TuneryError, match="a classifier reads only text"):
        rig.plan(tiny(), labelled, algorithm="classify")

    named = rig.plan(tiny(), rows, data={"columns": {"prompt": "prompt"}})
    assert named.images is None and "image" in [piece.path for piece in named.unused]
    pairs = rig.prepare(published("qwen3.5"), rows, algorithm="dpo")
    [[chosen, rejected]] = [example["images"] for example in examples_of(pairs)]
    assert chosen == rejected != [] and pairs.plan.images.count == 1


@pytest.mark.further
def test_the_plan_warns_of_a_blind_judge_and_of_another_resolution(rig, tiny, published):
    model, rows = published("qwen3.5"), [image_row(RED), image_row(BLUE)]
    parent = rig.prepare(model, rows, data=ALL_TRAINED | {"max_image_side": 64}).train().export()
    judge = {"type": "judge", "model": str(tiny()), "rubric": "Is it right?"}

    def warnings(data, **spec):
        data = {"train": None, "eval": rig.file(rows)} | data
        plan = rig.plan("job-1", algorithm="evaluate", parent=parent.as_parent(), data=data, **spec)
        return [any(w in each for each in plan.warnings) for w in ("image_side (64)", "not shown")]

    assert warnings({}, evaluation={"graders": [judge]}) == [True, True]
    assert warnings({"max_image_side": 64}) == [False, False]
