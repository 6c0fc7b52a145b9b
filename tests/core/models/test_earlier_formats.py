"""What format version 1 stored of these families still resumes, chats and merges.

It trained a multimodal checkpoint through its text-only class, and never quantised experts.
"""

from contextlib import contextmanager

import pytest
from peft import PeftModel

from core.folders import MANIFEST, seal
from core.models.writing.configs import edit_json
from core.protocol.tasks import JobTask
from tests.support.families.jobs import (
    FEW_ROWS,
    all_tensors,
    as_published,
    chat,
    read_json,
    share_of_update_missed,
)
from tests.support.rig import further, tensors
from tests.support.tiny import pair_rows

TRAINING = {"max_steps": 3, "batch_size": 2}


@contextmanager
def as_version_1():
    def save_as_transformers_does(job, model, folder, step, weights=None):
        model.save_pretrained(folder)
        job.tokenizer.save_pretrained(folder)
        job._record(step, full_weights=True).write(folder)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("core.models.heads.is_multimodal", lambda config: False)
        patch.setattr("core.planning.draft.settle_quantization", lambda asked, *_: asked)
        patch.setattr("core.workspace.job.Job.save_whole", save_as_transformers_does)
        yield


def without_new_fields(run):
    """Takes `experts` out of the stored plan and of the checkpoints' records."""

    def drop(fields):
        for section in ("lora", "quantization"):
            (fields[section] or {}).pop("experts", None)

    stored = run.task.model_dump(mode="json")
    drop(stored["plan"]["spec"])
    run.task = JobTask.model_validate(stored, strict=False)
    for folder in filter(lambda path: path.is_dir(), run.checkpoints):
        edit_json(folder / "tunery.json", drop)
        (folder / MANIFEST).unlink()
        seal(folder)
    return run


@pytest.mark.parametrize(
    ("name", "spec"),
    [
        ("qwen3.5", {"algorithm": "dpo", "lora": {"modules_to_save": ["norm", "lm_head"]}}),
        further("qwen3.5", {"lora": None}),
        further("qwen3.6-moe", {"quantization": "nf4", "lora": {"experts": 0}}),
    ],
    ids=str,
)
def test_a_paused_job_ends_as_it_would_have_and_exports_the_published_model(
    rig, published, name, spec
):
    base, rows = published(name), pair_rows(8) if "algorithm" in spec else FEW_ROWS
    options = {"training": TRAINING, "data": {"eval_fraction": 0}, **spec}
    with as_version_1():
        whole = without_new_fields(rig.prepare(base, rows, **options).train())
        paused = without_new_fields(rig.prepare(base, rows, **options).train(stop_after=2))
    if whole.plan.spec.lora:
        assert not any("language_model" in key for key in tensors(whole.weights))

    for run in (paused.resumed().train(), whole):
        merged = run.export().check().artifact("merged")
        assert all_tensors(merged).keys() == all_tensors(base).keys()
        assert read_json(merged / "config.json")["architectures"][0].endswith("Generation")
        assert share_of_update_missed(whole, as_published(merged)) < 1e-4
        if "algorithm" in spec:
            adapted = PeftModel.from_pretrained(as_published(base), run.artifact("adapter"))
            assert share_of_update_missed(whole, adapted) < 1e-4

    assert chat(rig, whole.weights) == pytest.approx(chat(rig, merged), abs=1e-4)
    if whole.plan.spec.lora:
        merge = rig.prepare("ckpt-3", algorithm="merge", parent=whole.checkpoint(3))
        merged = merge.train().export().check().artifact("merged")
        assert share_of_update_missed(whole, as_published(merged)) < 1e-4
