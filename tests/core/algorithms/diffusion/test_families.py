"""Each family: read as it is published, trained, exported, and loaded as its card says."""

import json
import re
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from core.errors import TuneryError
from core.models import sources
from core.models.config import load_tokenizer
from core.models.loading import load_base
from core.models.probe import Probe, mean_kl
from core.workspace.evidence import Evidence
from tests.support.diffusion_checkpoints import make_published
from tests.support.rig import further

# The logit of token 5 at each position, by each family's own code under transformers 4.57.6.
IDS = [0, 17, 45, 2, 301, 2, 88, 1]
OWN_LOGITS = {
    "llada": [0.42841, 0.93938, 0.3483, -0.24776, 0.87091, 0.25212, 0.52947, 0.55084],
    "llada-moe": [-1.04127, -0.09013, -1.30875, -1.21679, -1.31829, -0.76052, -1.39332, -0.58232],
    "dream": [-0.84635, 0.33786, -0.76787, -0.58481, -0.30564, -0.62406, -0.21036, -0.22901],
    "rnd1": [-1.64761, 0.1976, -1.94336, -2.12901, -1.44282, -2.06378, -1.36615, -1.06745],
}
LORA, QLORA, FULL = {}, {"quantization": "nf4"}, {"lora": None}
QUICK = {"name": "diffusion", "eval_draws": 1, "sampler": {"steps": 2}}
OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "llada"

class Model(LlamaForCausalLM):
    config_class = Config
"""


def load(folder, attention="sdpa"):
    source = sources.local(folder)
    return load_base(source, dtype="float32", device="cpu", attention=attention, head="masks")


def run_card(run, export, monkeypatch):
    card = (run.artifact(export) / "README.md").read_text()
    names = {}
    with monkeypatch.context() as patch:
        patch.chdir(run.artifact(export))
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(sys, "dont_write_bytecode", True)
        exec(re.search(r"```python\n(.*?)\n```", card, re.S)[1], names)
    assert sys.modules.pop("unmasking").__file__.startswith(str(run.artifact(export)))
    sys.path_importer_cache.pop(".", None)
    return names


def evidence(run, name):
    return Evidence.load(run.task.job_folder / name)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", OWN_LOGITS)
def test_a_published_layout_gives_the_logits_of_its_own_code(base, family, attention):
    model = load(base(family), attention)
    padded = model(torch.tensor([[*IDS, 1, 1]]), torch.tensor([[1] * 8 + [0, 0]]))
    for output in (model(torch.tensor([IDS])), padded):
        assert output.logits[0, :8, 5].tolist() == pytest.approx(OWN_LOGITS[family], abs=1e-4)


def test_a_tensor_that_the_native_class_has_no_place_for_is_not_dropped(rig):
    file = make_published(rig.folder / "biased", "llada") / "model.safetensors"
    bias = {"model.transformer.blocks.0.attn_out.bias": torch.ones(32)}
    save_file(load_file(file) | bias, file, {"format": "pt"})
    with pytest.raises(TuneryError, match="1 tensors that have no place"):
        load(file.parent)


@pytest.mark.parametrize(
    "family, settings",
    [
        ("llada", QLORA),
        ("llada-moe", LORA),
        ("dream", LORA),
        ("rnd1", FULL),
        ("bert", QLORA),
        ("distilbert", FULL),
        ("modernbert", LORA),
        ("qwen", {"config_overrides": {"rms_norm_eps": 0.01}}),
        further("gemma", QLORA),
        further("roberta", {"chat_template": "chatml"}),
        further("llada", FULL),
        further("rnd1", QLORA),
        further("bert", FULL | {"chat_template": "chatml"}),
        further("modernbert", {"lora": {"modules_to_save": ["dense"], "targets": ["Wqkv"]}}),
        further("bert", {"lora": {"bias": "all"}}),
        further("distilbert", {"quantization": {"method": "nf4", "skip_modules": ["lin1"]}}),
        further("mistral", FULL),
        further("gpt2", LORA),
    ],
    ids=str,
)
def test_each_family_learns_and_its_card_samples_from_the_trained_model(
    rig, base, monkeypatch, family, settings
):
    run = rig.run(base(family), algorithm=QUICK, training={"max_steps": 8}, **settings)
    assert run.report.held_out.after < run.report.held_out.before
    trained = evidence(run, "attempt/trained.pt")
    assert all(run.plan.diffusion.mask_id in ids for ids, _ in trained.probe)
    planned = load_tokenizer(
        sources.ModelSource(name=str(run.task.prepared / "tokenizer"), revision="")
    )
    for check in run.report.checks:
        assert check.conclusive and check.kl_export < 1e-8
        names = run_card(run, check.artifact, monkeypatch)
        names["model"].set_attn_implementation(run.plan.attention)
        assert mean_kl(trained.log_probs, Probe(trained.probe).log_probs(names["model"])) < 1e-8
        assert 0 < len(names["reply"]) <= run.plan.spec.algorithm.reply_length
        text = "It's 1234,  Say red.\n\ntoday"
        assert names["tokenizer"](text)["input_ids"] == planned(text)["input_ids"]
        assert names["tokenizer"].mask_token_id == names["settings"].mask_id


def test_children_start_where_a_diffusion_job_ended(rig, base):
    algorithm = QUICK | {"shift_logits": False}
    parent = rig.run(base("llama"), algorithm=algorithm)
    waiting = rig.plan("job-1", algorithm="diffusion", parent=parent.as_pending())
    assert waiting.diffusion.mask_id == parent.plan.diffusion.mask_id
    assert not waiting.diffusion.shift_logits and not waiting.vocabulary.added_tokens
    for settings, merged in [({}, True), (FULL, False)]:
        child = rig.run(
            "job-1", algorithm=QUICK, parent=parent.as_parent(merged=merged), **settings
        )
        assert child.plan.diffusion == parent.plan.diffusion
        assert child.report.held_out.before == pytest.approx(parent.report.held_out.after, rel=1e-5)
    merge = rig.run("job-1", algorithm="merge", parent=parent.as_parent())
    record = json.loads((merge.artifact("merged") / "diffusion.json").read_text())
    assert record == parent.plan.diffusion.model_dump()

    starts = [{"parent": parent.as_parent()}, {"parent": parent.as_pending()}, {}]
    for start in starts:
        for causal in ("sft", "reward"):
            with pytest.raises(TuneryError, match='is a diffusion model.*"algorithm": "diffusion"'):
                rig.plan(parent.artifact("merged"), algorithm=causal, **start)


@pytest.mark.further
def test_diffusion_starts_from_the_merge_of_a_causal_adapter(rig, base):
    parent = rig.run(base("llama"))
    runs = [
        rig.run("job-1", algorithm=QUICK, parent=parent.as_parent(merged=merged))
        for merged in (True, False)
    ]
    assert any("Masked diffusion cannot join" in warning for warning in runs[0].plan.warnings)
    assert runs[0].report.held_out.after == pytest.approx(runs[1].report.held_out.after, rel=1e-4)
    assert not (runs[1].task.job_folder / "artifacts/base/diffusion.json").exists()


@pytest.mark.further
def test_a_variant_that_cannot_be_mapped_runs_only_on_its_own_listed_code(rig, base):
    folder = rig.folder / "variant"
    load(base("llada")).save_pretrained(folder)
    load_tokenizer(sources.local(base("llada"))).save_pretrained(folder)
    code = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "llada", "block_type": "sequential", "auto_map": code}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(OWN_CODE)
    with pytest.raises(TuneryError, match='block_type = "sequential".*TUNERY_REMOTE_CODE'):
        rig.plan(folder, algorithm="diffusion")
    rig.access.remote_code = [str(folder)]
    own, mapped = (rig.run(model, algorithm=QUICK) for model in (folder, base("llada")))
    assert own.plan.diffusion == mapped.plan.diffusion
    assert own.report.held_out.after == pytest.approx(mapped.report.held_out.after, rel=1e-4)
