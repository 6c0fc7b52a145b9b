import json
import re

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from core.errors import TuneryError
from core.folders import find_damage
from core.models import sources
from core.models.probe import Probe, mean_kl
from core.models.provenance import Provenance
from core.workspace.evidence import Evidence
from tests.support.rig import tensors
from tests.support.tiny import FAMILIES, echo_rows, make_model, make_tokenizer

MEMORISE = {"max_steps": 30, "learning_rate": 1e-2, "schedule": "constant"}
ONE_REPLY = [row | {"completion": "blue bird"} for row in echo_rows()]


def assert_exact(run, limit=1e-8):
    assert [check.artifact for check in run.report.checks] == run.plan.spec.exports
    for check in run.report.checks:
        assert check.conclusive and check.kl_start > 1e-4 and check.kl_export < limit


def kl_from_trained(run, model):
    trained = Evidence.load(run.task.attempt_folder / "trained.pt")
    return mean_kl(trained.log_probs, Probe(trained.probe).log_probs(model))


def answer(folder, prompt="Say cat dog."):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": prompt}], add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=20)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "settings", [{}, {"quantization": "nf4"}, {"lora": None}], ids=["lora", "qlora", "full"]
)
def test_every_family_learns_and_exports_the_trained_model(rig, tiny, family, settings):
    run = rig.run(tiny(family), **settings)
    assert_exact(run)
    assert run.report.held_out.after < run.report.held_out.before
    assert kl_from_trained(run, _plain(run.artifact("merged"), run)) < 1e-8


def _plain(folder, run):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation=run.plan.attention)


@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", {"dora": True}),
        ("llama", {"rslora": True, "dropout": 0.1, "r": 4, "alpha": 3.5}),
        ("gpt2", {"bias": "all"}),
        ("gpt2", {"bias": "lora_only", "targets": ["c_attn"]}),
        ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        ("qwen", {"modules_to_save": ["lm_head"]}),
        ("gemma", {"modules_to_save": ["embed_tokens"]}),
        ("gpt2", {"modules_to_save": ["wte"]}),
        ("qwen", {"targets": ["embed_tokens", "q_proj"]}),
    ],
)
def test_lora_options_survive_the_merge_and_load_in_plain_peft(rig, tiny, family, lora):
    run = rig.run(tiny(family), lora=lora)
    assert_exact(run)
    adapter = AutoPeftModelForCausalLM.from_pretrained(
        run.artifact("adapter"), attn_implementation=run.plan.attention
    )
    assert kl_from_trained(run, adapter) < 1e-8


@pytest.mark.parametrize(
    ("family", "module"), [("llama", "lm_head"), ("qwen", "embed_tokens"), ("gpt2", "wte")]
)
def test_a_saved_module_really_trains(rig, tiny, family, module):
    run = rig.run(tiny(family), lora={"modules_to_save": [module]})
    before, after = (_plain(folder, run) for folder in (tiny(family), run.artifact("merged")))
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)
    assert after.config.tie_word_embeddings == before.config.tie_word_embeddings


@pytest.mark.parametrize(
    "settings",
    [
        {"quantization": {"method": "fp4", "double_quant": False, "skip_modules": ["o_proj"]}},
        {"quantization": "nf4", "lora": {"dora": True}},
        {"quantization": "int8"},
        {"dtype": "bfloat16"},
        {"dtype": "bfloat16", "quantization": "nf4"},
        {"dtype": "bfloat16", "lora": None},
        {"export_dtype": "float16"},
    ],
    ids=str,
)
def test_precisions_are_honoured_and_pass_the_check(rig, tiny, settings):
    run = rig.run(tiny(), **settings)
    assert_exact(run, limit=5e-3)
    dtypes = {tensor.dtype for tensor in tensors(run.artifact("merged")).values()}
    assert dtypes == {
        getattr(torch, settings.get("export_dtype", settings.get("dtype", "float32")))
    }
    assert {tensor.dtype for tensor in tensors(run.weights).values()} == {torch.float32}


def test_a_checkpoint_that_comes_quantised_trains_and_merges(rig, tiny):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = rig.folder / "bnb"
    AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    run = rig.run(folder)
    assert run.plan.spec.quantization.method == "nf4"
    assert_exact(run)
    assert "quantization_config" not in (run.artifact("merged") / "config.json").read_text()
    with pytest.raises(TuneryError, match="comes quantised as nf4"):
        rig.plan(folder, quantization="int8")


@pytest.mark.parametrize("settings", [{}, {"quantization": "nf4"}, {"dtype": "bfloat16"}], ids=str)
@pytest.mark.parametrize("export", ["adapter", "merged"])
def test_a_zeroed_adapter_fails_the_check(rig, tiny, settings, export):
    run = rig.prepare(tiny(), exports=[export], **settings).train()
    zeroed = {name: torch.zeros_like(tensor) for name, tensor in tensors(run.weights).items()}
    save_file(zeroed, run.weights / "adapter_model.safetensors")
    with pytest.raises(TuneryError, match=f"`{export}` export failed its check.*nats"):
        run.export().check()


@pytest.mark.parametrize("settings", [{}, {"quantization": "nf4"}], ids=str)
def test_a_wrong_base_fails_the_check(rig, tiny, settings):
    other = sources.local(make_model(rig.folder / "other", seed=1))
    run = rig.prepare(tiny(), **settings).train().export()
    record = Provenance.read(run.artifact("adapter"))
    record.model_copy(update={"base": other}).write(run.artifact("adapter"))
    with pytest.raises(TuneryError, match="`adapter` export failed its check"):
        run.check()

    run = rig.prepare(tiny(), exports=["merged"], **settings).train()
    run.plan.start.base = other
    with pytest.raises(TuneryError, match="`merged` export failed its check"):
        run.export().check()


def test_qlora_merged_into_the_original_base_fails_the_check(rig, tiny):
    run = rig.prepare(tiny(), quantization="nf4", exports=["merged"], training={"max_steps": 1})
    run.train().plan.spec.quantization = None
    with pytest.raises(TuneryError, match="failed its check"):
        run.export().check()


def test_an_update_within_rounding_is_called_inconclusive(rig, tiny):
    run = rig.run(tiny(), export_dtype="bfloat16", training={"learning_rate": 1e-6})
    assert not any(check.conclusive for check in run.report.checks)
    assert run.updates[-1].type == "check_inconclusive"
    assert "Inconclusive" in (run.artifact("merged") / "README.md").read_text()
    zeroed = {name: 0 * tensor for name, tensor in tensors(run.artifact("adapter")).items()}
    save_file(zeroed, run.artifact("adapter") / "adapter_model.safetensors")
    with pytest.raises(TuneryError, match="does not hold the trained tensors"):
        run.check()


@pytest.mark.parametrize(
    ("model", "spec", "reply"),
    [
        ({"stops": ["</s>"]}, {}, "blue bird<|end|>"),
        ({"stops": ["</s>"], "family": "qwen"}, {"chat_template": "chatml"}, "blue bird<|im_end|>"),
        ({"stops": ["</s>"]}, {"chat_template": "chatml", "lora": None}, "blue bird<|im_end|>"),
        ({"stops": ["</s>"], "template": None, "bos": False}, {}, " blue bird</s>"),
    ],
    ids=["unlearnt terminator", "added terminator", "added, full weights", "no template or BOS"],
)
def test_a_plain_reload_stops_on_the_trained_terminator(rig, model, spec, reply):
    options = {name: model.pop(name) for name in ("template", "bos") if name in model}
    folder = make_model(rig.folder / "base", tokenizer=make_tokenizer(**options), **model)
    run = rig.run(folder, ONE_REPLY, training=MEMORISE, **spec)
    assert answer(run.artifact("merged")) == reply


@pytest.mark.parametrize("family", ["llama", "gemma"], ids=["untied", "tied"])
def test_only_the_unlearnt_rows_of_the_embedding_train(rig, family):
    base = make_model(rig.folder / "base", family, stops=["</s>"])
    run = rig.run(base)
    tokenizer = make_tokenizer()
    before, after = (_plain(folder, run) for folder in (base, run.artifact("merged")))
    changed = (before.lm_head.weight != after.lm_head.weight).any(dim=1).nonzero().flatten()
    assert tokenizer.convert_ids_to_tokens(changed) == ["<|user|>", "<|assistant|>", "<|end|>"]


@pytest.mark.parametrize("settings", [{}, {"quantization": "nf4"}], ids=str)
def test_added_tokens_resize_the_embedding_and_survive_the_merge(rig, tiny, settings):
    run = rig.run(tiny(), special_tokens={"pad": "<pad>", "additional": ["<sql>"]}, **settings)
    assert_exact(run)
    tokenizer = AutoTokenizer.from_pretrained(run.artifact("merged"))
    rows = _plain(run.artifact("merged"), run).get_input_embeddings().num_embeddings
    assert rows == len(tokenizer) == len(make_tokenizer()) + 2
    assert tokenizer.pad_token == "<pad>" and tokenizer.tokenize("<sql>") == ["<sql>"]


def test_the_export_is_ready_for_inference(rig):
    base = make_model(rig.folder / "base", use_cache=False)
    idle_flags = {"temperature": 0.6, "length_penalty": 2.0, "early_stopping": True}
    generation = idle_flags | {"eos_token_id": [1, 5], "repetition_penalty": 1.1}
    (base / "generation_config.json").write_text(json.dumps(generation))
    merged = rig.run(base, config_overrides={"rms_norm_eps": 0.01}).artifact("merged")
    config = json.loads((merged / "config.json").read_text())
    assert (config["use_cache"], config["rms_norm_eps"]) == (True, 0.01)
    generation = json.loads((merged / "generation_config.json").read_text())
    assert (generation["eos_token_id"], generation["repetition_penalty"]) == ([1, 5], 1.1)
    assert find_damage(merged) is None
    assert not list(merged.glob("*.pt*"))


@pytest.mark.parametrize("export", ["adapter", "merged"])
def test_the_card_holds_the_record_and_its_code_loads_the_trained_model(
    rig, tiny, monkeypatch, export
):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)  # on any CPU
    run = rig.run(
        tiny(),
        name="<b>*mine*</b>",
        quantization="nf4",
        chat_template="chatml",
        config_overrides={"rms_norm_eps": 0.01},
    )
    card = (run.artifact(export) / "README.md").read_text()
    assert r"# &lt;b&gt;\*mine\*&lt;/b&gt;" in card
    for fact in (run.plan.data_sha256["train"], run.plan.start.base.revision, torch.__version__):
        assert fact in card
    spec = json.loads(re.search(r"```json\n(.*?)\n```", card, re.S)[1])
    assert spec == run.plan.spec.model_dump(mode="json", exclude={"trackers"})
    monkeypatch.chdir(run.artifact(export))
    names = {}
    exec(re.search(r"```python\n(.*?)\n```", card, re.S)[1], names)
    assert kl_from_trained(run, names["model"]) < 1e-8
