"""Jobs with images, from the plan to the checked exports."""

import json

import pytest
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel

from core.engine import vision
from core.errors import TuneryError
from core.models.vision import vision_parameters
from core.protocol.tasks import Note
from core.workspace.job import Job
from tests.support.image_jobs import GRPO, colour_rows, picture
from tests.support.images import image_row
from tests.support.ranks import train_on_ranks
from tests.support.rig import assert_same_weights, tensors

pytestmark = pytest.mark.further
TOWER = {"train_vision_tower": True}
FEW = {"answers": 2, "max_new_tokens": 4, "general_text": False}


def prepare(rig, folder, rows, held_out=(), **spec):
    data = {"eval": rig.file(held_out)} if held_out else {"eval_fraction": 0}
    return rig.prepare(folder, rows, data=data, dtype="float32", **spec)


def warnings_of(run):
    return [note.type for note in run.updates if isinstance(note, Note) and note.level == "warn"]


def changed_in_tower(run, folder):
    """Returns the share of the tower's matrices that differ between the export and its base."""
    base, merged = tensors(folder), tensors(run.artifact("merged"))
    names = [name for name in base if "vis" in name and base[name].dim() == 2]
    return sum(not base[name].float().equal(merged[name].float()) for name in names) / len(names)


def test_sft_learns_from_images_and_the_report_and_the_checks_use_them(rig, published):
    folder, rows = published("qwen3.5"), colour_rows(24)
    training = {"max_steps": 40, "batch_size": 6, "learning_rate": 5e-3, "eval_every": 40}
    run = prepare(rig, folder, rows[:12], rows[12:], lora=None, training=training, evaluation=FEW)
    report = run.train().export().evaluate().check().report
    swapped = report.swapped_images
    assert swapped.uses_images and swapped.rows == 12 and swapped.swapped > 2 * swapped.own
    assert swapped.own == pytest.approx(report.held_out.after)
    assert not warnings_of(run) and changed_in_tower(run, folder) == 0
    assert report.checks[0].kl_with_image < 1e-6
    assert "AutoProcessor" in (run.artifact("merged") / "README.md").read_text()

    settings = run.artifact("merged") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"do_normalize": False}))
    with pytest.raises(TuneryError, match="reads an image differently"):
        run.check()


def test_the_report_warns_if_the_text_alone_gives_the_completion(rig, published):
    rows = [image_row(picture(n), f"Say {'ab'[n % 2]}.", "ab"[n % 2]) for n in range(20)]
    run = prepare(rig, published("ministral3-bf16"), rows[:8], rows[8:], evaluation=FEW)
    report = run.train().evaluate().report
    assert not report.swapped_images.uses_images and warnings_of(run) == ["images_unused"]
    assert any("does not seem to use its images" in note for note in report.notes)


@pytest.mark.parametrize(
    "kind, spec",
    [("dpo", {"algorithm": "dpo", "quantization": "nf4"}), ("grpo", {"algorithm": GRPO})],
    ids=["dpo-qlora", "grpo"],
)
def test_an_image_is_encoded_once_and_a_job_resumes_exactly(
    rig, published, monkeypatch, kind, spec
):
    calls, encode = [], Qwen3_5VisionModel.forward
    monkeypatch.setattr(
        Qwen3_5VisionModel, "forward", lambda *a, **k: calls.append(1) or encode(*a, **k)
    )
    folder, rows = published("qwen3.5"), colour_rows(9, kind)
    spec = spec | {"training": {"max_steps": 4, "batch_size": 3}}
    whole = prepare(rig, folder, rows[:6], **spec).train()
    # The probe's image is encoded once for the paths, and three times by the model's own pass.
    assert len(calls) == 6 + 4 and not warnings_of(whole)
    assert all(step.get("sampler_gap", 0) < 1e-4 for step in whole.metrics)
    assert not any("visual" in name for name in tensors(whole.weights))

    monkeypatch.setattr(vision, "MOST_KEPT_BYTES", 1)  # What is kept must change nothing.
    stopped = prepare(rig, folder, rows[:6], rows[6:], **spec).train(stop_after=2)
    resumed = stopped.resumed().train().export().evaluate().check()
    assert_same_weights(resumed.weights, whole.weights)
    assert resumed.report.swapped_images.metric == {"dpo": "loss", "grpo": "reward"}[kind]
    assert (resumed.artifact("adapter") / "preprocessor_config.json").is_file()


def test_a_second_model_shares_features_only_with_an_equal_tower(rig, published, monkeypatch):
    calls, encode = [], Qwen3_5VisionModel.forward
    monkeypatch.setattr(
        Qwen3_5VisionModel, "forward", lambda *a, **k: calls.append(1) or encode(*a, **k)
    )
    folder, rows = published("qwen3.5"), colour_rows(4, "dpo")
    spec = {"algorithm": "dpo", "lora": None, "training": {"max_steps": 3, "batch_size": 2}}
    whole = prepare(rig, folder, rows, **spec).train()
    assert len(calls) == 4 + 4  # as with an adapter
    assert whole.metrics[0]["margin"] == pytest.approx(0, abs=1e-5)
    resumed = prepare(rig, folder, rows, **spec).train(stop_after=2).resumed().train()
    assert_same_weights(resumed.weights, whole.weights)

    job = Job(whole.task)
    policy, reference = job.load(), job.load()
    vision_parameters(reference)[-1].data += 1
    vision.keep_features(policy)
    vision.keep_features_of_reference(reference, policy, job.ranks)
    assert vision._kept[reference.base_model].latest is not vision._kept[policy.base_model].latest


def test_an_adapter_on_the_tower_is_merged_and_checked(rig, published):
    folder = published("gemma4-e2b")
    training = TOWER | {"max_steps": 2, "activation_checkpointing": True}
    spec = {"training": training, "special_tokens": {"additional": ["<new>"]}}
    run = prepare(rig, folder, colour_rows(4), **spec).train().export().check()
    assert changed_in_tower(run, folder) > 0.9 and not warnings_of(run)
    assert not any("audio" in name for name in tensors(run.weights))
    merge = rig.run(folder, algorithm="merge", parent=run.checkpoint(2), dtype="float32")
    assert merge.report.checks[0].kl_with_image < 1e-6


def test_a_reference_without_the_adapter_sees_the_bare_tower(rig, published):
    """The parent's adapter reaches into the tower, which this job leaves frozen."""
    folder, training = published("qwen3.5"), {"max_steps": 2, "learning_rate": 0.02}
    parent = prepare(rig, folder, colour_rows(4), training=training | TOWER).train().export()
    spec = {"algorithm": {"name": "dpo", "reference": "base"}, "parent": parent.as_parent()}
    rows = colour_rows(4, "dpo")
    frozen = prepare(rig, "job-1", rows, training={"max_steps": 2}, **spec).train()
    trained = prepare(rig, "job-1", rows, training={"max_steps": 2} | TOWER, **spec).train()
    assert frozen.metrics[0]["margin"] == pytest.approx(trained.metrics[0]["margin"], abs=1e-5)
    before, after = tensors(parent.weights), tensors(frozen.weights)
    assert all(before[name].equal(after[name]) == ("visual" in name) for name in before)


@pytest.mark.parametrize(
    "algorithm",
    ["kto", {"name": "orpo", "train_on_prompt": True}, GRPO | {"name": "rloo"}],
    ids=["kto", "orpo", "rloo"],
)
def test_other_algorithms_give_the_same_gradients_on_both_paths(rig, published, algorithm):
    norms = []
    for is_fast in (True, False):
        training = {"max_steps": 2, "fast_path": is_fast}
        run = prepare(
            rig,
            published("qwen3-vl"),
            colour_rows(4, "dpo"),
            algorithm=algorithm,
            training=training,
        )
        norms.append([step["grad_norm"] for step in run.train().metrics])
    assert norms[0] == pytest.approx(norms[1], rel=1e-3)


@pytest.mark.parametrize(
    "strategy, lora, training", [("sharded", None, TOWER), ("data_parallel", {}, {})], ids=str
)
def test_two_ranks_train_what_one_does(rig, published, strategy, lora, training):
    """In some steps one rank has an image, and the other has none."""
    texts = [image_row("Look.", completion=word) for word in ("one", "two", "three")]
    folder, rows = published("gemma4-31b"), [*colour_rows(3), *texts]
    spec = {"lora": lora, "training": training | {"max_steps": 3, "batch_size": 2}}
    spec["training"] |= {"optimizer": "sgd", "learning_rate": 0.1}
    alone = prepare(rig, folder, rows, **spec).train().export()
    rig.count = 2
    run = prepare(rig, folder, rows, resources={"devices": 2, "strategy": strategy}, **spec)
    train_on_ranks(run).export().check()
    assert_same_weights(run.artifact("merged"), alone.artifact("merged"), atol=1e-5)
    assert bool(changed_in_tower(run, folder)) == bool(training) and not warnings_of(run)


def test_the_plan_counts_the_tower_and_refuses_to_train_it_on_text(rig, published):
    folder = published("qwen3.5")
    with pytest.raises(TuneryError, match="No row has an image"):
        rig.plan(folder, training=TOWER)
    rows = [image_row(picture(n).resize((1024, 1024))) for n in range(2)]
    spec = {"lora": None, "data": {"eval_fraction": 0}}
    frozen, trained = (
        rig.plan(folder, rows, training={"max_length": 2048} | more, **spec) for more in ({}, TOWER)
    )
    assert frozen.trainable_parameters < trained.trainable_parameters == trained.parameters
    assert frozen.memory_bytes < trained.memory_bytes
