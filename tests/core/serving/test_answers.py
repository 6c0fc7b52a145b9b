"""The chat process's work, in the test's process."""

import json
import resource
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from core.data import dialect
from core.data.token_file import read_tokens
from core.engine.sampler import Completion
from core.errors import TuneryError
from core.folders import seal
from core.models import sources
from core.serving import loading
from core.serving.writing import CompletionStream
from core.spec.chat import ChatRequest, ScoreRequest
from tests.support.rig import Rig, further
from tests.support.serving import ASKED, Desk, as_trained, by_transformers, exported
from tests.support.tiny import TEMPLATE, make_model, make_tokenizer, pair_rows

pytestmark = pytest.mark.xdist_group("answers")
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {"type": "object"}}}]


@pytest.fixture(scope="module")
def shop(tmp_path_factory, model_root):
    return Rig(tmp_path_factory.mktemp("answers"), [model_root])


@pytest.fixture(scope="module")
def plain(shop, tiny):
    return exported(shop, tiny())


@pytest.fixture
def loads(monkeypatch):
    """The base models that were read from disk."""
    names, load_base = [], loading.load_base
    monkeypatch.setattr(
        loading,
        "load_base",
        lambda source, **rest: names.append(source.name) or load_base(source, **rest),
    )
    return names


@pytest.mark.parametrize("family", ["qwen", further("llama")])
def test_each_adapter_answers_as_its_merge_and_leaves_nothing_on_the_base(shop, family, loads):
    base = make_model(shop.folder / f"biased-{family}", family, attention_bias=True)
    head = {"modules_to_save": ["lm_head"], "dora": True}
    runs = [
        exported(shop, base, lora={"bias": "all"}),
        exported(shop, base, chat_template="chatml"),  # a grown embedding, and trained rows
        exported(shop, base, lora=head),
    ]
    desk, bare = Desk(shop), by_transformers(base)
    for run in runs:
        assert desk.chat(run) == by_transformers(run.artifact("merged")) != bare
        assert desk.chat(base) == bare
    assert loads == [str(base)]


@pytest.mark.parametrize("way", ["embedding", "olora"])
def test_an_adapter_that_writes_into_its_base_leaves_nothing_behind(shop, tiny, way):
    adapter, merged = shop.folder / way, shop.folder / f"{way}-merged"
    model = AutoModelForCausalLM.from_pretrained(tiny())
    if way == "embedding":
        model.get_input_embeddings().weight.data *= 2
    config = LoraConfig(target_modules=["v_proj"], init_lora_weights=way == "olora" and way)
    model = get_peft_model(model, config)
    model.save_pretrained(adapter, save_embedding_layers=way == "embedding")
    model.merge_and_unload().save_pretrained(merged)
    make_tokenizer().save_pretrained(merged)
    desk = Desk(shop)
    desk.chat(tiny())
    assert desk.chat(adapter) == by_transformers(merged)
    assert desk.chat(tiny()) == by_transformers(tiny())


def test_a_folder_that_was_written_anew_is_loaded_anew(shop):
    """Also if only the middle of its weights differs."""
    folder, desk = make_model(shop.folder / "rewritten", intermediate_size=4096), Desk(shop)
    before, fingerprint = desk.chat(folder), sources.local(folder).revision
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.o_proj.weight"] *= -5
    save_file(tensors, folder / "new", {"format": "pt"})
    (folder / "new").replace(folder / "model.safetensors")
    assert sources.local(folder).revision != fingerprint
    assert desk.chat(folder) == by_transformers(folder) != before


@pytest.mark.parametrize(
    "spec",
    [{"quantization": "nf4"}, further({"lora": None}), further({"lora": {"r": 4}, "child": True})],
)
def test_qlora_full_weights_and_a_merged_start_answer_as_their_merge(shop, tiny, plain, spec):
    spec = dict(spec)
    parent = plain.as_parent(merged=False) if spec.pop("child", False) else None
    run, desk = exported(shop, "job-1" if parent else tiny(), parent=parent, **spec), Desk(shop)
    for each in (run, plain, run):
        assert desk.chat(each) == by_transformers(each.artifact("merged"))


@pytest.mark.parametrize("method", ["nf4", further("int8")])
def test_adapters_swap_on_a_quantised_base(shop, tiny, method, loads):
    run = shop.prepare(tiny(), quantization=method, training={"checkpoint_every": 2}).train()
    early, late = (as_trained(run, folder) for folder in run.checkpoints)
    desk = Desk(shop)
    first, second, again = (desk.chat(each) for each in (early, late, early))
    assert first == again != second and len(loads) == 1


def test_the_prompt_is_the_one_that_training_made(shop):
    template = TEMPLATE.replace("{% for m", "{{ mood }}{% for m")
    base = make_model(shop.folder / "moody", tokenizer=make_tokenizer(template=template))
    turns = [*ASKED, {"role": "assistant", "content": "red"}, {"role": "user", "content": "Go on."}]
    reply = {"role": "assistant", "content": "cat"}
    own = [{"role": "developer", "content": [{"type": "text", "text": "Be long."}]}, *turns]
    run = shop.prepare(
        base,
        [{"messages": [*turns, reply]}, {"messages": [*own, reply]}],
        data={"system_prompt": "Be brief.", "eval_fraction": 0},
        chat_template_args={"mood": "today"},
        training={"max_steps": 1},
    ).train()
    model = Desk(shop).answerer._finder.find("job-1", as_trained(run, run.weights), "tokens")
    for messages, row in zip((turns, own), read_tokens(run.task.prepared)["train"], strict=True):
        ids = model.conversations.prompt_ids(messages, [])
        [trained_ids], [is_trained] = row["input_ids"], row["trained"]
        assert trained_ids[: len(ids)] == ids and is_trained[len(ids) - 1 :][:2] == [False, True]
    assert model.conversations.decode(ids).startswith("<s>today<|system|>\nBe long.")


def test_a_template_runs_only_while_memory_is_bounded(shop, tiny, monkeypatch):
    limits, render = [], dialect.render

    def spy(*arguments, **options):
        limits.append(resource.getrlimit(resource.RLIMIT_DATA)[0])
        return render(*arguments, **options)

    monkeypatch.setattr(dialect, "render", spy)
    Desk(shop).chat(tiny())
    assert limits and resource.RLIM_INFINITY not in limits


def _flip_a_bit(folder):
    content = bytearray((folder / "adapter_model.safetensors").read_bytes())
    content[-5] ^= 1
    (folder / "adapter_model.safetensors").write_bytes(content)


def _drop_a_tensor(folder):
    tensors = load_file(folder / "adapter_model.safetensors")
    save_file(dict(list(tensors.items())[1:]), folder / "adapter_model.safetensors")
    seal(folder)


@pytest.mark.parametrize(
    ("harm", "code", "words"),
    [
        (shutil.rmtree, "model_damaged", "missing"),
        (lambda folder: (folder / "adapter_config.json").unlink(), "model_damaged", "is missing"),
        (_flip_a_bit, "model_damaged", "does not match its checksum"),
        (_drop_a_tensor, "adapter_mismatch", "it lacks"),
    ],
)
def test_a_harmed_adapter_is_an_error_even_while_it_is_loaded(
    shop, plain, tmp_path, harm, code, words
):
    folder = shutil.copytree(plain.artifact("adapter"), tmp_path / "adapter")
    desk, trained = Desk(shop), as_trained(plain, folder)
    before = desk.chat(trained)
    harm(folder)
    for _ in range(2):
        error = desk.refusal(trained)
        assert (error.code, error.param) == (code, "model") and words in error.message
    assert desk.chat(plain) == before


def test_an_adapter_is_refused_on_another_base_of_the_same_shape(shop, plain):
    other = make_model(shop.folder / "other", seed=1)
    folder = shutil.copytree(plain.artifact("adapter"), shop.folder / "moved")
    config = json.loads((folder / "adapter_config.json").read_text())
    config["base_model_name_or_path"] = str(other)
    (folder / "adapter_config.json").write_text(json.dumps(config))
    desk = Desk(shop)
    assert "made for another base" in desk.refusal(folder).message

    run = shop.prepare(other, training={"max_steps": 1}).train()
    desk.chat(as_trained(run, run.weights))
    make_model(other, seed=2)
    assert "made for another base" in desk.refusal(as_trained(run, run.weights)).message


def test_the_operators_folders_and_remote_code_rule_chat(shop, plain, tmp_path):
    assert Desk(shop).refusal(make_model(tmp_path / "outside")).code == "path_not_allowed"
    assert Desk(Rig(shop.folder, [])).refusal(plain).code == "path_not_allowed"
    coded = make_model(shop.folder / "coded")
    own_code = {"model_type": "own", "auto_map": {"AutoConfig": "own.OwnConfig"}}
    (coded / "config.json").write_text(json.dumps(own_code))
    assert Desk(shop).refusal(coded).code == "remote_code_not_allowed"


def test_only_the_request_sets_sampling(shop, tiny):
    opinionated = shutil.copytree(tiny(), shop.folder / "opinionated")
    config = json.loads((opinionated / "generation_config.json").read_text())
    config |= {"do_sample": True, "top_k": 1, "repetition_penalty": 3.0, "max_new_tokens": 1}
    (opinionated / "generation_config.json").write_text(json.dumps(config))
    desk, drawn = Desk(shop), {"temperature": 1, "seed": -1}
    assert desk.chat(opinionated, **drawn) == desk.chat(tiny(), **drawn)
    assert desk.chat(tiny(), **drawn) != desk.chat(tiny(), temperature=1, seed=2)
    for greedy in ({"top_p": 0}, {"top_k": 1}, {"temperature": 1e-300}):
        assert desk.chat(tiny(), **drawn | greedy)[0] == desk.chat(tiny())[0]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"max_tokens": 2048}, "messages", "context is 2048"),
        ({"messages": [*ASKED, {"role": "assistant", "content": "a"}]}, "messages", "last message"),
        ({"messages": [{"role": "user", "content": " "}]}, "messages", "empty"),
        ({"tools": TOOLS}, "tools", "drops or refuses tool"),
        ({"tools": [{"type": "web_search"}]}, "tools", "function with a name"),
    ],
)
def test_what_the_model_cannot_take_is_refused(shop, tiny, fields, param, words):
    error = Desk(shop).refusal(tiny(), **fields)
    assert error.param == param and words in error.message and "chatml" not in error.message


def test_a_model_whose_output_is_nan_gives_no_answer(shop, tiny):
    model = AutoModelForCausalLM.from_pretrained(tiny())
    model.model.norm.weight.data[0] = torch.nan
    model.save_pretrained(broken := shutil.copytree(tiny(), shop.folder / "nan"))
    assert "NaN" in Desk(shop).refusal(broken).message


@pytest.mark.parametrize(
    ("written", "fields", "text", "calls"),
    [
        (" né 猫 🐈", {}, "né 猫 🐈", []),
        (" red STOX blue STOP cat", {"stop": ["STOP"]}, "red STOX blue ", []),
        (" red STO", {"stop": "STOP"}, "red STO", []),
        (
            ' So. <tool_call>{"name": "find", "arguments": {"a": "é"}}</tool_call>',
            {"tools": TOOLS},
            "So.",
            [("find", '{"a": "é"}')],
        ),
        (" So <tool_call>{oh</tool_call>", {"tools": TOOLS}, "So <tool_call>{oh</tool_call>", []),
    ],
)
def test_pieces_hold_whole_characters_and_no_stop_text_or_tool_call(
    shop, written, fields, text, calls
):
    if not (bare := shop.folder / "bare").exists():
        make_model(bare, tokenizer=make_tokenizer(template=None))
    model = Desk(shop).answerer._finder.find(str(bare), None, "tokens")
    assert model.conversations.prompt_ids(ASKED, TOOLS)
    request = ChatRequest(model="x", messages=ASKED, **fields)
    answer = CompletionStream(0, model.conversations, [1], request, [0])
    ids = [*model.tokenizer(written, add_special_tokens=False)["input_ids"], 1]
    grown = [Completion(ids[:n], [0.0] * n, finished=n == len(ids)) for n in range(1, len(ids) + 1)]
    pieces = list(filter(None, map(answer.piece, grown)))
    assert "".join(piece.text for piece in pieces) == text and len(pieces) > 1
    assert [(c.function.name, c.function.arguments) for c in pieces[-1].tool_calls] == calls
    assert pieces[-1].finish_reason == ("tool_calls" if calls else "stop")


def test_scores_are_those_of_the_reward_models_merge(shop, tiny, plain):
    run, desk = exported(shop, tiny(), pair_rows(), algorithm="reward"), Desk(shop)
    request = ScoreRequest(model="x", messages=ASKED, completions=["red", "dog today today"])
    tokenizer = AutoTokenizer.from_pretrained(run.artifact("merged"))
    model = AutoModelForSequenceClassification.from_pretrained(run.artifact("merged"))
    chats = [[*ASKED, {"role": "assistant", "content": reply}] for reply in request.completions]
    inputs = [tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats]
    _, done = desk.ask(request, run)
    assert done.scores == pytest.approx([model(**each).logits.item() for each in inputs], abs=1e-4)
    assert done.prompt_tokens == sum(each["input_ids"].numel() for each in inputs)
    assert "/v1/scores" in desk.refusal(run).message
    for untrained in (plain, tiny()):
        with pytest.raises(TuneryError, match="no trained head"):
            desk.ask(request, untrained)
    with pytest.raises(TuneryError, match="context is 2048"):
        desk.ask(request.model_copy(update={"completions": ["red cat " * 2000]}), run)
