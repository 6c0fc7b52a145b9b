import gzip
import json
import re

import numpy as np
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from core.data.split import hold_out
from core.errors import TuneryError
from core.planning.modules import list_modules
from tests.support.planning import LLAMA_8B, gpu, with_config
from tests.support.tiny import echo_rows, jsonl, make_model


def test_every_row_is_accounted_for(rig, tiny):
    long, good = "red " * 50, echo_rows(20)
    rows = jsonl(
        [*good, good[0], {"prompt": long, "completion": "a"}, {"prompt": "a", "completion": long}]
    )
    rows += b'{"prompt": "torn\n'
    with pytest.raises(TuneryError, match="line 24.*on_bad_row"):
        rig.plan(tiny(), rows)
    data = {"on_bad_row": "skip", "eval": rig.file([good[1], {"prompt": "new", "completion": "a"}])}
    plan = rig.plan(tiny(), rows, data=data, training={"max_length": 40, "batch_size": 5})
    assert plan.rows.model_dump() == {
        "read": 26,
        "used": 24,
        "rejected": 2,
        "train": 22,
        "eval": 2,
        "duplicates": 1,
        "eval_overlap": 1,
        "labelled_bad": 0,
    }
    assert [(r.source, r.lines) for r in plan.rejections] == [("train", [22]), ("train", [24])]
    assert "max_length" in plan.rejections[0].reason
    assert plan.truncation.rows == 2 and plan.lengths.p50 < 40 < plan.lengths.max
    assert plan.steps == 5 and len(plan.warnings) == 5
    assert [(span.text, span.trained) for span in plan.preview[0].spans] == [
        (f"<s><|user|>\n{good[0]['prompt']}<|end|>\n<|assistant|>\n", False),
        ("blue bird<|end|>", True),
    ]


def test_a_plan_with_no_reply_token_left_fails(rig, tiny):
    with pytest.raises(
        TuneryError, match="No row of data.train can be used. 40 left out.*max_length"
    ):
        rig.plan(tiny(), training={"max_length": 4})


def test_a_fault_in_the_held_out_file_names_that_file(rig, tiny):
    with pytest.raises(TuneryError, match="held-out data.*line 2") as raised:
        rig.plan(tiny(), data={"eval": rig.file(jsonl(echo_rows(1)) + b"{oops}\n")})
    assert raised.value.param == "data.eval"


def test_csv_text_reaches_the_tokenizer_as_typed(rig, tiny):
    saved = "\ufeffPrompt;Completion\r\nNA;007\r\n01/02/2024;1.50\r\n".encode()
    clean = [{"prompt": "NA", "completion": "007"}, {"prompt": "01/02/2024", "completion": "1.50"}]
    previews = [rig.plan(tiny(), rows).preview for rows in (clean, saved, gzip.compress(saved))]
    assert len({str([row.spans for row in preview]) for preview in previews}) == 1


def test_the_split_is_a_tenth_capped_and_max_rows_makes_a_trial(rig, tiny):
    def counts(**data):
        rows = rig.plan(tiny(), echo_rows(100), data=data).rows
        return rows.train, rows.eval

    assert [counts(), counts(max_eval_rows=3), counts(max_rows=20)] == [(90, 10), (97, 3), (18, 2)]
    assert any("Nothing is held out" in each for each in rig.plan(tiny(), echo_rows(5)).warnings)


@settings(derandomize=True, deadline=None, max_examples=50, database=None)
@given(st.lists(st.integers(0, 20), min_size=1), st.integers(0, 10), st.integers(0, 99))
def test_property_a_split_is_seeded_and_keeps_equal_prompts_on_one_side(prompts, wanted, seed):
    prompts = np.array(prompts)
    held = hold_out(prompts, wanted, seed)
    assert held.sum() <= wanted and not set(prompts[held]) & set(prompts[~held])
    assert (held == hold_out(prompts, wanted, seed)).all()
    unique = np.unique(prompts)
    assert hold_out(unique, wanted, seed).sum() == min(wanted, len(unique))


def test_data_comes_from_the_box_only_under_its_roots(rig, tiny):
    (rig.folder / "set").mkdir()
    (rig.folder / "set" / "train.jsonl").write_bytes(jsonl(echo_rows(7)))
    plan = rig.plan(tiny(), data={"train": {"hub": str(rig.folder / "set")}})
    assert plan.rows.read == 7 and len(plan.data_sha256["train"]) == 64
    (rig.folder / "link").symlink_to(tiny() / "config.json")
    outside = [
        tiny() / "config.json",
        rig.folder / "link",
        rig.folder / ".." / "x",
        "relative.jsonl",
    ]
    for source in [
        *({"path": str(path)} for path in outside),
        {"hub": str(tiny())},
        {"hub": "./x"},
    ]:
        with pytest.raises(TuneryError, match="not an absolute path under TUNERY_DATA_ROOTS"):
            rig.plan(tiny(), data={"train": source})


def test_the_plan_lists_matched_modules_and_counts_parameters(rig, tiny):
    plan = rig.plan(tiny(), lora={"r": 4, "targets": ["q_proj", "layers.1.mlp.up_proj"]})
    assert plan.lora.modules == [
        "model.layers.0.self_attn.q_proj",
        "model.layers.1.self_attn.q_proj",
        "model.layers.1.mlp.up_proj",
    ]
    assert plan.lora.trainable_parameters == 2 * 4 * (64 + 64) + 4 * (64 + 128)
    assert (
        plan.parameters
        == transformers.AutoModelForCausalLM.from_pretrained(tiny()).num_parameters()
    )
    groups = {group.name: group for group in list_modules(rig.plan_task(tiny("phi3"))).modules}
    assert (groups["qkv_proj"].count, groups["qkv_proj"].shape, groups["lm_head"].kind) == (
        2,
        [128, 64],
        "head",
    )


@pytest.mark.parametrize(
    ("family", "spec", "param", "words"),
    [
        (
            "phi3",
            {"lora": {"targets": ["q_proj", "v_proj", "o_proj"]}},
            "lora.targets",
            "'q_proj', 'v_proj'.*use qkv_proj.*gate_up_proj",
        ),
        ("llama", {"lora": {"targets": ["q_prj"]}}, "lora.targets", "Did you mean 'q_proj'"),
        (
            "llama",
            {"lora": {"targets": ["lm_head"]}},
            "lora.targets",
            "list it in lora.modules_to_save",
        ),
        ("llama", {"lora": {"modules_to_save": ["score"]}}, "lora.modules_to_save", "'score'"),
        (
            "llama",
            {"quantization": {"method": "nf4", "skip_modules": ["x"]}},
            "quantization.skip_modules",
            "'x'",
        ),
        ("llama", {"dtype": "float16"}, "dtype", "needs a GPU"),
        ("llama", {"attention": "flash_attention_2"}, "attention", "flash-attn"),
        ("gemma", {"attention": "sdpa"}, "attention", "exactly"),
        ("llama", {"training": {"optimizer": "paged_adamw_8bit"}}, "training.optimizer", "GPU"),
        (
            "llama",
            {"training": {"optimizer": "sgd", "adam_beta1": 0.5}},
            "training.adam_beta1",
            "no such",
        ),
        ("gpt2", {"training": {"max_length": 300}}, "training.max_length", "256 tokens"),
        (
            "llama",
            {"config_overrides": {"rms_norm_ep": 1}},
            "config_overrides.rms_norm_ep",
            "'rms_norm_eps'",
        ),
        ("llama", {"config_overrides": {"auto_map": {}}}, "config_overrides.auto_map", "no field"),
        ("llama", {"config_overrides": {"hidden_size": "big"}}, "config_overrides", "refuses"),
        ("llama", {"lora": None, "exports": ["adapter"]}, "exports", "no adapter"),
        ("llama", {"config_overrides": {"intermediate_size": 9}}, "config_overrides", "resize"),
        ("llama", {"config_overrides": {"num_hidden_layers": 0}}, "config_overrides", "remove"),
        (
            "llama",
            {"quantization": "nf4", "lora": {"modules_to_save": ["down_proj"]}},
            "lora.modules_to_save",
            "skip_modules",
        ),
        ("gpt2", {"dtype": "bfloat16", "lora": {"bias": "all"}}, "lora.bias", "16-bit norm"),
        ("llama", {"quantization": "int8", "lora": {"dora": True}}, "lora.dora", 'Use "nf4'),
        (
            "gpt2",
            {"dtype": "bfloat16", "quantization": "nf4", "lora": {"bias": "lora_only"}},
            "lora.bias",
            "rounds the biases",
        ),
        ("llama", {"revision": "main"}, "revision", "no revisions"),
    ],
)
def test_a_setting_is_honoured_or_refused(rig, tiny, family, spec, param, words):
    with pytest.raises(TuneryError, match=words) as raised:
        rig.plan(tiny(family), **spec)
    assert raised.value.param == param


def test_a_folder_that_is_no_causal_model_is_refused(rig):
    folder = make_model(rig.folder / "model")
    for name, words in [
        ("tokenizer.json", "tokenizer"),
        ("model.safetensors", "lacks the weights"),
        ("config.json", "no config.json"),
    ]:
        (folder / name).unlink()
        with pytest.raises(TuneryError, match=words):
            rig.plan(folder)
    encoder = make_model(rig.folder / "encoder")
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained(encoder)
    with pytest.raises(TuneryError, match="not a causal language model"):
        rig.plan(encoder)
    with pytest.raises(TuneryError, match="quantised with gptq"):
        rig.plan(with_config(rig.folder / "gptq", quantization_config={"quant_method": "gptq"}))


@pytest.mark.parametrize(
    ("capability", "dtype"), [(6.1, "float32"), (7.5, "float16"), (8.6, "bfloat16")]
)
def test_auto_follows_the_hardware(rig, tiny, capability, dtype):
    rig.device = gpu(capability)
    plan = rig.plan(tiny())
    assert (plan.dtype, plan.device.kind) == (dtype, "cuda")
    assert plan.device.met_by(gpu(7.0)) == (dtype != "bfloat16")
    if capability < 8:
        with pytest.raises(TuneryError, match="lacks bfloat16"):
            rig.plan(tiny(), dtype="bfloat16")


def test_defaults_bend_to_the_model(rig, tiny):
    assert rig.plan(tiny("gemma")).attention == "eager"
    assert rig.plan(tiny("gpt2")).spec.training.max_length == 256
    lora, whole = (rig.plan(tiny(), **spec).spec.training for spec in ({}, {"lora": None}))
    assert lora.learning_rate == pytest.approx(10 * whole.learning_rate)


def test_memory_decides_the_micro_batch_and_checkpointing(rig):
    model, rows = with_config(rig.folder / "8b", **LLAMA_8B), [{"text": "red " * 20_000}]
    chosen = []
    for gib in (140, 40, 22):
        rig.device = gpu(9.0, gib)
        plan = rig.plan(model, rows, training={"max_length": 2048})
        assert plan.memory_bytes <= rig.device.memory_bytes
        chosen.append(
            (plan.spec.training.activation_checkpointing, plan.spec.training.micro_batch_tokens)
        )
    assert [checkpointing for checkpointing, _ in chosen] == [False, False, True]
    assert chosen[0][1] > chosen[1][1]


def test_names_too_long_for_a_file_system_are_not_found(rig, tiny):
    with pytest.raises(TuneryError, match="does not exist"):
        rig.plan(tiny(), data={"train": {"path": str(rig.folder / ("x" * 300))}})
    with pytest.raises(TuneryError):
        rig.plan(tiny(), data={"train": {"hub": "x" * 300}})


def test_a_job_that_no_device_holds_is_refused_with_settings_that_do_fit(rig):
    model, rig.device = with_config(rig.folder / "8b", **LLAMA_8B), gpu(8.6, 12)
    with pytest.raises(TuneryError, match=r"needs about 1\d\d\.\d GiB.*has 12.0 GiB") as raised:
        rig.plan(model, lora=None)
    mend = json.loads(re.search(r"would fit with (.*)\.$", raised.value.message)[1])
    assert mend["quantization"] == "nf4" and rig.plan(model, **mend).memory_bytes < 12 * 2**30
    rig.device = gpu(8.6, 2)
    with pytest.raises(TuneryError, match="choose a smaller model"):
        rig.plan(model)
