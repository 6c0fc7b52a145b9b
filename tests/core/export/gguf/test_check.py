"""GGUF exports of tiny models, and the faults that the check in llama.cpp finds."""

import json
import shutil

import pytest

from core.errors import TuneryError
from core.export.gguf_files import unquantized_file
from core.models.writing.configs import edit_json
from core.workspace.job import Job
from tests.support.families.jobs import finished
from tests.support.images import drawn, image_row
from tests.support.llama_cpp import rewrite, setting
from tests.support.tiny import MARKERS, TEMPLATE, make_model, make_tokenizer

pytestmark = pytest.mark.further
STRONG = {"max_steps": 8, "learning_rate": 1e-2}


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if not path.is_symlink())


def test_the_check_fails_on_a_wrong_template_rope_base_or_token(gguf_rig, tmp_path):
    # Large weights make attention depend on positions, as a trained model's does.
    # llama.cpp would stop on <|end|> by its name alone, so this model ends its turns otherwise.
    tokenizer = make_tokenizer(
        template=TEMPLATE.replace("<|end|>", "<|over|>"), markers=[*MARKERS[:3], "<|over|>"]
    )
    model = make_model(
        tmp_path / "model", tokenizer=tokenizer, stops=["<|over|>"], initializer_range=0.2
    )
    run = gguf_rig.prepare(model, exports=["gguf"], gguf_quantization="Q4_0", training=STRONG)
    job = Job(run.train().export().task)
    file, unquantized = run.artifact("gguf") / "model-Q4_0.gguf", unquantized_file(job)
    template = setting(file, "tokenizer.chat_template")
    faults = [
        (
            [file],
            "tokenizer.chat_template",
            template.replace("<|assistant|>", "<|Assistant|>").encode(),
            "template",
        ),
        ([file], "llama.rope.freq_base", 100, "has llama.rope.freq_base = 100"),
        ([file, unquantized], "llama.rope.freq_base", 100, "even before quantisation"),
        ([file], "tokenizer.ggml.add_eos_token", True, "tokenises the prompt"),
        ([file], "tokenizer.ggml.eot_token_id", 0, "does not stop on"),
    ]
    for files, name, value, message in faults:
        intact = {each: each.read_bytes() for each in files}
        for each in files:
            rewrite(each, name, value)
        with pytest.raises(TuneryError, match=message) as raised:
            run.check()
        assert raised.value.code == "export_check_failed"
        for each, content in intact.items():
            each.write_bytes(content)

    written = bytes_in(job.task.job_folder) - bytes_in(job.task.prepared)
    assert written < run.plan.disk_bytes
    [check] = run.check().report.checks
    assert check.gguf.kl_unquantized < check.threshold < check.kl_export
    assert not unquantized.exists()


def test_a_wrong_rope_base_fails_even_where_the_outputs_hardly_show_it(gguf_rig, tiny):
    run = gguf_rig.prepare(tiny(), exports=["gguf"], export_dtype="bfloat16", training=STRONG)
    file = run.train().export().artifact("gguf") / "model-Q8_0.gguf"
    for each in (file, unquantized_file(Job(run.task))):
        rewrite(each, "llama.rope.freq_base", 20_000)
    with pytest.raises(TuneryError, match="freq_base = 20000, where the model has 10000"):
        run.check()


def test_a_small_update_does_not_survive_coarse_quantisation(gguf_rig, tiny):
    run = finished(gguf_rig, tiny(), gguf_quantization="Q2_K", training={"learning_rate": 1e-4})
    adapter, merged, gguf = run.report.checks
    assert min(adapter.survived, merged.survived) > 0.99 and merged.warning is None
    assert gguf.survived < 0.5 and "such as Q8_0" in gguf.warning
    assert [note.message for note in run.updates if getattr(note, "type", "") == "little_survived"]
    assert gguf.warning in (run.artifact("gguf") / "README.md").read_text()


@pytest.mark.parametrize("lora", [{}, None], ids=["lora", "full"])
def test_a_later_export_is_checked_on_the_jobs_rows_and_has_its_system_prompt(gguf_rig, tiny, lora):
    data = {"system_prompt": "Be blue.", "eval_fraction": 0}
    first = gguf_rig.prepare(tiny(), data=data, lora=lora, training=STRONG).train().export().check()
    later = gguf_rig.run(
        "job-1", algorithm="merge", parent=first.as_parent(), gguf_quantization="bf16"
    )
    check = later.report.checks[-1]
    assert check.gguf.rows == 5 and check.gguf.file == "model-BF16.gguf" and check.survived > 0.95
    assert check.kl_start == pytest.approx(first.report.checks[0].kl_start, rel=0.25)
    assert 'SYSTEM """Be blue."""' in (later.artifact("gguf") / "Modelfile").read_text()


def test_a_base_model_with_new_tokens_stops_on_its_new_end_of_turn(gguf_rig, tiny, tmp_path):
    model = shutil.copytree(tiny(), tmp_path / "base")
    (model / "chat_template.jinja").unlink()
    for template, stop in ((None, "</s>"), ("raw", "</s>"), ("chatml", "<|im_end|>")):
        run = finished(
            gguf_rig, model, exports=["gguf"], chat_template=template, quantization="nf4"
        )
        assert run.report.checks[0].gguf.stop_tokens[0] == stop


def test_a_model_that_was_trained_on_images_gets_a_projector(gguf_rig, published, tmp_path):
    rows = [image_row(drawn(colour), completion=colour) for colour in ("red", "blue", "green")]
    model = shutil.copytree(published("qwen3-vl"), tmp_path / "model")
    scaling = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}  # as the published file has
    edit_json(model / "preprocessor_config.json", lambda fields: fields.update(scaling))
    run = finished(gguf_rig, model, rows, exports=["gguf"])
    assert setting(run.artifact("gguf") / "mmproj.gguf", "clip.has_vision_encoder")
    assert "--mmproj mmproj.gguf" in (run.artifact("gguf") / "README.md").read_text()
    assert "measured on text alone" in json.dumps(run.report.checks[0].gguf.notes)
