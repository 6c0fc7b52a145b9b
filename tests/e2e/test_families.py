"""Default jobs through the real service, and their merges in Ollama."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download

from tests.support.families.checkpoints import FAMILIES
from tests.support.families.jobs import all_tensors, as_published, read_json
from tests.support.llama_cpp import private_ollama
from tests.support.stack import Stack
from tests.support.tiny import echo_rows, jsonl

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.xdist_group("families")]
SMOLLM2, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
MANUAL = Path(__file__).parents[2] / "docs" / "guides" / "quick-start.md"


@pytest.fixture(scope="module")
def stack(tmp_path_factory, model_root):
    with Stack(tmp_path_factory.mktemp("families"), model_root) as stack:
        yield stack.start("serve")


@pytest.fixture(scope="module")
def default_job(stack):
    """The job that the two required fields give on a model, run once."""
    data, jobs = {"train": stack.upload(jsonl(echo_rows(10)))}, {}

    def job_on(model):
        if model not in jobs:
            jobs[model] = stack.succeed(stack.submit({"model": str(model), "data": data}), 600)
        return jobs[model]

    return job_on


def says(stack, model):
    messages = [{"role": "user", "content": "Say red cat."}]
    body = {"model": model, "messages": messages, "max_tokens": 4}
    return stack.post("/chat/completions", json=body)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_default_job_succeeds_and_chats(stack, default_job, published, name):
    job = default_job(published(name))
    report = stack.get(f"/jobs/{job['id']}/report")
    assert report["error"] is None and report["held_out"]["after"] != report["held_out"]["before"]
    config = read_json(stack.artifact_path(job["id"], "merged") / "config.json")
    assert config["architectures"] == [FAMILIES[name].architecture]
    assert says(stack, job["id"])["usage"]["completion_tokens"] > 0


def test_the_real_smolvlm_learns_a_text_file_and_keeps_its_eyes(stack):
    data = {"train": stack.upload(MANUAL.read_bytes(), "manual.txt"), "eval_fraction": 0.25}
    training = {"max_length": 128, "batch_size": 2, "learning_rate": 1e-3}
    job = stack.succeed(stack.submit({"model": SMOLVLM, "data": data, "training": training}), 600)
    report = stack.get(f"/jobs/{job['id']}/report")
    assert all(check["conclusive"] for check in report["checks"])
    base, merged = downloaded(SMOLVLM), stack.artifact_path(job["id"], "merged")
    before, after = all_tensors(base), all_tensors(merged)
    assert before.keys() == after.keys()
    changed = [key for key in before if not torch.equal(before[key].float(), after[key])]
    assert len(changed) == 7 * 30 and all(".text_model." in key for key in changed)
    for name in ("preprocessor_config.json", "processor_config.json", "tokenizer.json"):
        assert (merged / name).read_bytes() == (base / name).read_bytes()
    assert type(as_published(merged)).__name__ == "Idefics3ForConditionalGeneration"
    assert says(stack, job["id"])["choices"][0]["message"]["content"]


def downloaded(name):
    patterns = ["*.json", "*.txt", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))


@pytest.fixture(scope="module")
def ollama_import(tmp_path_factory):
    """Imports a folder into a private Ollama, and returns what Ollama then knows of it."""
    home = tmp_path_factory.mktemp("ollama")

    def imported(folder):
        copy = shutil.copytree(folder, home / "model")  # it does not follow the hub cache's links
        (home / "Modelfile").write_text(f"FROM {copy}\n")
        ollama.create("model", home)
        shutil.rmtree(copy)
        shown = ollama.post("show", model="model", verbose=True)
        shapes = {tensor["name"]: tensor["shape"] for tensor in shown["tensors"]}
        return shown["model_info"] | {"shapes": shapes, "template": shown["template"]}

    with private_ollama(home) as ollama:
        yield imported


@pytest.mark.parametrize("name", [SMOLLM2, "llama3.1", "qwen3.5", "gemma4-e2b", "gemma4-31b"])
def test_ollama_imports_a_merge_with_the_metadata_of_its_base(
    stack, default_job, ollama_import, published, name
):
    base = downloaded(name) if name == SMOLLM2 else published(name)
    job = default_job(name if name == SMOLLM2 else base)
    expected, found = ollama_import(base), ollama_import(stack.artifact_path(job["id"], "merged"))
    assert "rope.freq_base" in json.dumps(list(expected))
    assert {key for key in expected | found if expected.get(key) != found.get(key)} == set()
