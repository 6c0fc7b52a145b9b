"""Well-known families as GGUF, and the prompts that Ollama itself makes from their Modelfiles."""

import pytest

from core.data.dialect import ASK, CALL, RESULT, TOOLS, Dialect
from core.export.llama_cpp.comparing import TOOL_CONVERSATIONS, plain_conversations
from core.models.writing.configs import edit_json
from core.workspace.job import Job
from tests.support.families.jobs import FEW_ROWS, SHORT, finished
from tests.support.llama_cpp import private_ollama, with_every_row_named

pytestmark = [pytest.mark.further, pytest.mark.xdist_group("ollama")]
WITH_TOOLS = TOOL_CONVERSATIONS | {"two rounds": ([ASK, CALL, RESULT, CALL, RESULT], TOOLS)}


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with private_ollama(tmp_path_factory.mktemp("ollama")) as running:
        yield running


def compact(text):
    """Removes the two ways in which Ollama's JSON differs: spaces, and the place of `required`."""
    return text.replace('": ', '":').replace(', "', ',"').replace(',"required":["place"]', "")


@pytest.mark.parametrize(
    ("family", "arguments"),
    [
        ("qwen3.5", {}),
        ("qwen3.5", {"enable_thinking": False}),
        ("qwen2.5", {}),
        ("gemma4-e2b", {}),
        ("gemma4-31b", {}),
        ("gpt-oss-mxfp4", {}),
        ("llama3.1", {}),
    ],
    ids=[
        "qwen3.5",
        "qwen3.5-unthinking",
        "qwen2.5",
        "gemma4-e2b",
        "gemma4-31b",
        "gpt-oss",
        "llama",
    ],
)
def test_ollama_prompts_a_family_as_training_did(
    gguf_rig, ollama, published, tmp_path, family, arguments
):
    model = with_every_row_named(published(family), tmp_path / "model")
    if family == "qwen3.5":  # llama.cpp reads the pattern of layers from this published field
        edit_json(
            model / "config.json", lambda c: c["text_config"].update(full_attention_interval=2)
        )
    run = finished(gguf_rig, model, exports=["gguf"], chat_template_args=arguments)
    [check] = run.report.checks
    assert check.survived > 0.9 and check.gguf.conversations == 3
    assert len(check.gguf.stop_tokens) == len(run.plan.vocabulary.stop_ids)
    assert not [note for note in check.gguf.notes if "tools: llama-server" in note]

    ollama.create("tuned", run.artifact("gguf"))
    tokenizer = Job(run.task).tokenizer
    conversations = plain_conversations(None) | ({} if family == "llama3.1" else WITH_TOOLS)
    for name, (messages, tools) in conversations.items():
        texts = (
            Dialect(tokenizer).probe(messages, tools),
            ollama.prompt("tuned", messages, tools=tools),
        )
        expected, found = (text.removeprefix(tokenizer.bos_token or "") for text in texts)
        assert compact(found) == compact(expected) if tools else found == expected, name
    if family.startswith(("gemma4", "gpt-oss")):
        return  # Ollama splits their text by the published tokenizers' rules.
    # Ollama's count shows that it adds one BOS token where training had one.
    ids = tokenizer(Dialect(tokenizer).probe([ASK], []), add_special_tokens=False)["input_ids"]
    assert ollama.chat("tuned", [ASK], options={"num_predict": 1})["prompt_eval_count"] == len(ids)


@pytest.mark.parametrize(
    "system",
    ['Say "hi".\nFROM {{ .Prompt }} "x"', 'End with """\nPARAMETER a\u00a0b 👩\u200d💻\\'],
    ids=["quoted", "unquotable"],
)
def test_any_system_prompt_reaches_the_model_as_it_is(gguf_rig, ollama, tiny, system):
    data = {"system_prompt": system, "eval_fraction": 0}
    run = gguf_rig.prepare(tiny(), FEW_ROWS, data=data, training=SHORT, exports=["gguf"])
    ollama.create("tuned", run.train().export().artifact("gguf"))
    tokenizer = Job(run.task).tokenizer
    expected = Dialect(tokenizer).probe([{"role": "system", "content": system}, ASK], [])
    assert ollama.prompt("tuned", [ASK]) == expected.removeprefix(tokenizer.bos_token)
