"""Tokens that must be learnt can be learnt, and a job starts from the right chat template."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from core.data.token_file import read_tokens
from core.errors import TuneryError
from tests.support.conversations import call, chat
from tests.support.real_templates import template_text, tokenizer_and_stops
from tests.support.reserved_tokens import EMBEDDING, HEAD, RESERVED, moods, reserving, with_rows
from tests.support.serving import Desk, exported
from tests.support.tiny import TEMPLATE, echo_rows, make_model, make_tokenizer

ANSWERS = ["<think>red</think><开心>", "<think>red</think><难过>"]
LEARNING = {"max_steps": 40, "batch_size": 8, "learning_rate": 2e-2}


def answers(folder):
    generate = pipeline("text-generation", str(folder), device="cpu")
    asked = [[{"role": "user", "content": animal}] for animal in ("cat", "dog")]
    written = generate(asked, do_sample=False, max_new_tokens=8)
    return [each[0]["generated_text"][-1]["content"] for each in written]


def warning(plan, words):
    return "".join(text for text in plan.warnings if words in text)


def test_reserved_tokens_with_rows_of_zeros_are_learnt(rig):
    base = reserving(rig)
    ids = with_rows(base, RESERVED, lambda _: 0)
    run = exported(rig, base, moods(*RESERVED[:2]), training=LEARNING, added_tokens=RESERVED[:2])
    assert run.plan.vocabulary.trained_token_ids == ids[:2]
    assert "<|reserved_0|> <|reserved_1|>" in warning(run.plan, "never learnt")
    assert answers(run.artifact("merged")) == RESERVED[:2]
    head = load_file(run.artifact("merged") / "model.safetensors")[HEAD]
    assert [bool(head[id].any()) for id in ids] == [True, True, False]

    child = rig.plan("job-1", moods(*RESERVED[1:]), parent=run.as_parent())
    assert "embeddings: <|reserved_2|>. Merge it" in warning(child, "never learnt")


@pytest.mark.parametrize("family", ["llama", "qwen"])
@pytest.mark.parametrize(
    ("tokens", "change", "matrices"),
    [
        (RESERVED[:1], lambda matrix: matrix.mean(dim=0), [EMBEDDING]),
        (RESERVED, lambda _: 0.1 + 0.001 * torch.randn(3, 64), [EMBEDDING, HEAD]),
        (["q"], lambda _: 1e-20, [EMBEDDING, HEAD]),
        ([], lambda _: 0, []),
    ],
    ids=["at the mean", "drifted together", "an ordinary token", "all trained"],
)
def test_an_untrained_row_is_found_by_looking(rig, family, tokens, change, matrices):
    base = reserving(rig, family)
    ids = with_rows(base, tokens, change, matrices)
    rows = moods(RESERVED[0], "q")
    assert rig.plan(base, rows).vocabulary.trained_token_ids == ids[:1]
    assert not warning(rig.plan(base, rows, lora=None), "never learnt")


def test_the_markers_of_thoughts_and_calls_train_in_a_base_model(rig):
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    tokenizer, stops = tokenizer_and_stops("qwen3")
    tokenizer.add_tokens(markers)
    base = make_model(rig.folder / "base", "qwen", tokenizer=tokenizer, stops=stops)
    ids = with_rows(base, markers, lambda _: 0.1)
    row = chat("Tide?", {"reasoning_content": "Ask.", "tool_calls": [call("tide", {"pier": 1})]})
    assert rig.plan(base, [row]).vocabulary.trained_token_ids == sorted(ids)

    random = make_model(rig.folder / "random", "qwen", tokenizer=tokenizer, stops=["</s>"])
    turns = tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert rig.plan(random, [row]).vocabulary.trained_token_ids == sorted(ids + turns)


def test_weights_that_cannot_be_looked_at_are_said_to_be_so(rig):
    base = reserving(rig)
    torch.save(load_file(base / "model.safetensors"), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    assert "<|reserved_0|>" in warning(rig.plan(base, moods(RESERVED[0], "q")), "cannot tell")


@pytest.mark.slow
def test_only_the_unused_tokens_of_a_real_model_look_untrained(rig):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.safetensors"])
    text = Path(json.__file__).read_text()[:2000]
    plan = rig.plan(name, moods(text, "<issue_closed><filename>"))
    tokens = AutoTokenizer.from_pretrained(name).convert_ids_to_tokens
    assert tokens(plan.vocabulary.trained_token_ids) == ["<issue_closed>"]


def test_ordinary_tokens_survive_decoding_and_special_ones_are_warned_of(rig, tiny):
    tokens, rows = ["<think>", "</think>", "<开心>", "<难过>"], moods(*ANSWERS)
    special = rig.plan(tiny(), rows, special_tokens={"additional": tokens})
    assert " ".join(tokens) in warning(special, "`added_tokens`")
    run = exported(rig, tiny(), rows, training=LEARNING, added_tokens=tokens)
    assert run.plan.vocabulary.added_tokens == tokens and not warning(run.plan, "special")
    assert answers(run.artifact("merged")) == ANSWERS
    assert Desk(rig).chat(run, messages=[{"role": "user", "content": "dog"}])[0] == ANSWERS[1]


@pytest.mark.parametrize(("token", "problem"), [("<café>", "decoded as"), ("</s>", "one place")])
def test_an_ordinary_token_that_would_not_survive_is_refused(rig, tiny, token, problem):
    with pytest.raises(TuneryError, match=problem) as raised:
        rig.plan(tiny(), added_tokens=["<ok>", token])
    assert raised.value.param == "added_tokens.1"


def test_rows_with_reasoning_turn_thinking_on_for_the_job_and_its_export(rig, tiny):
    rows = [*echo_rows(100) * 6, {"prompt": "Say red.", "completion": "<think>Hm.</think>red"}]
    template = template_text("qwen3_5_nothink")
    run = rig.prepare(tiny(), rows, chat_template=template, data={"eval_fraction": 0})
    assert run.plan.spec.chat_template_args == {"enable_thinking": True}
    assert "enable_thinking" in run.plan.warnings[0]
    tokenizer = AutoTokenizer.from_pretrained(run.task.prepared / "tokenizer")
    examples = read_tokens(run.task.prepared)["train"]
    asked = [{"role": "user", "content": "Say red."}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    assert len(examples) == len(rows)
    assert tokenizer.decode(examples[-1]["input_ids"][0]).startswith(f"{prompt}Hm.\n</think>")


@pytest.mark.parametrize("files", ["vocab.json", "chat_template.jinja", "tokenizer_config.json"])
def test_an_adapter_made_elsewhere_keeps_its_template(rig, tiny, files):
    template, folder = "OWN " + TEMPLATE, rig.folder / "adapter"
    model = AutoModelForCausalLM.from_pretrained(tiny())
    get_peft_model(model, LoraConfig(task_type="CAUSAL_LM")).save_pretrained(folder)
    settings = {"tokenizer_class": "GPT2Tokenizer", "chat_template": template}
    if files == "chat_template.jinja":
        (folder / files).write_text(template)
    else:
        settings |= dict.fromkeys(["bos_token", "unk_token"], "<s>") | {"eos_token": "</s>"}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if files == "vocab.json":
        make_tokenizer().backend_tokenizer.model.save(str(folder))
    plan = rig.plan(folder)
    assert plan.preview[0].spans[0].text.startswith("OWN ")
    assert (plan.start.tokenizer.name == str(folder)) == (files == "vocab.json")
    conversations = Desk(rig).answerer._finder.find(str(folder), None, "tokens").conversations
    asked = conversations.prompt_ids([{"role": "user", "content": "red"}], [])
    assert conversations.decode(asked).startswith("OWN ")


def test_a_template_that_only_the_processor_has_is_used(rig, tiny):
    base = shutil.copytree(tiny(), rig.folder / "processor")
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "OWN " + TEMPLATE}))
    run = rig.run(base, training={"max_steps": 2})
    assert run.plan.preview[0].spans[0].text.startswith("OWN ")
