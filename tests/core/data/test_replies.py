"""Reading a reply by the model's own format, in chat and for graders."""

import json

import pytest

from core.data.inference import Conversations, read_prompt
from core.data.replies.probing import read_reply_format
from core.engine.sampler import Completion, Sampling
from core.serving.writing import CompletionStream
from core.spec.chat import ChatRequest
from core.workspace.completions import as_answer
from tests.support.conversations import Tokens, call, chat
from tests.support.template_tokens import TOOLS, tokens_for
from tests.support.tiny import TEMPLATE

ASKED = [{"role": "user", "content": "Use <think> tags."}]
ARGUMENTS = {
    "city": " São \"P\" 'x'\n  b}, (c) </tool_call>",
    "code": "75001",
    "deep": {"a": [1.5, True]},
}
# One template for each kind of marker and each notation of arguments.
FORMATS = [
    *("qwen3", "qwen3_5_think", "glm4_7", "gptoss", "gemma4_v5", "mistral_medium_3_5"),
    *("lfm2_2_5_v4", "deepseekv4_1_flash", "muse_spark", "inkling", "nemotron_3_nano"),
]


class Model:
    """Writes given tokens after the prompt that chat makes."""

    def __init__(self, name):
        self.tokens = tokens_for(name)
        self.stop_ids = self.tokens.vocabulary.stop_ids
        self.conversations = Conversations(self.tokens.tokenizer, self.tokens.vocabulary, None)

    def trained(self, reply):
        [text] = self.tokens.trained(chat(ASKED[0]["content"], reply))
        return text

    def completion(self, text):
        ids = self.tokens.tokenizer.encode(text, add_special_tokens=False)
        return Completion(ids, [0.0] * len(ids), finished=ids[-1] in self.stop_ids)

    def chat(self, text, **fields):
        request, ids = ChatRequest(model="x", messages=ASKED, **fields), self.completion(text).ids
        prompt = self.conversations.prompt_ids(ASKED, request.tools)
        answer = CompletionStream(0, self.conversations, self.stop_ids, request, prompt)
        pieces = [answer.piece(Completion(ids[:n], [0.0] * n)) for n in range(1, len(ids))]
        return list(filter(None, [*pieces, answer.piece(self.completion(text), is_last=True)]))

    def graded(self, text):
        prompt = {
            "input_ids": [self.conversations.prompt_ids(ASKED, [])],
            "about": json.dumps({"tools": TOOLS}),
        }
        sampling = Sampling(99, self.stop_ids, self.conversations.decode)
        return as_answer(prompt, self.completion(text), sampling, self.conversations)


def joined(pieces):
    functions = [each.function for each in pieces[-1].tool_calls]
    return (
        "".join(piece.reasoning for piece in pieces),
        "".join(piece.text for piece in pieces),
        [{"name": each.name, "arguments": json.loads(each.arguments)} for each in functions],
    )


@pytest.mark.parametrize("name", FORMATS)
def test_chat_and_graders_read_back_what_was_trained(name):
    model, reasoning, text = Model(name), "1 < 2, so 猫.\nDone", "It is <b>blue</b>."
    written = model.trained({"content": text, "reasoning_content": reasoning})
    pieces, answer = model.chat(written, tools=TOOLS), model.graded(written)
    assert joined(pieces) == (reasoning, text, []) and len(pieces) > 10
    assert (answer.reasoning, answer.text, answer.thinks_once_and_answers) == (
        reasoning,
        text,
        True,
    )
    assert answer.whole.lstrip().startswith(answer.reply_format.thinking.opening.strip())

    cut_off = written.partition("Done")[0]
    assert joined(model.chat(cut_off)) == ("1 < 2, so 猫.", "", [])
    assert model.graded(cut_off).text == "" and not model.graded(cut_off).thinks_once_and_answers

    calls = [call("forecast", ARGUMENTS), call("a.b-c", {})][: 1 if name == "gptoss" else 2]
    written = model.trained({"reasoning_content": reasoning, "tool_calls": calls})
    pieces, functions = model.chat(written, tools=TOOLS), [each["function"] for each in calls]
    assert joined(pieces) == (reasoning, "", functions)
    assert pieces[-1].finish_reason == "tool_calls"
    assert model.graded(written).tool_calls == functions

    broken = written.partition("75001")[0]
    _, kept, no_calls = joined(model.chat(broken, tools=TOOLS))
    assert "forecast" in kept and not no_calls


def test_reasoning_stays_in_the_text_on_request_and_where_the_template_has_no_form_for_it():
    written = "<think>\nhm\n</think>\n\nred"
    assert joined(Model("qwen3").chat(written, separate_reasoning=False)) == ("", written, [])
    assert joined(Model("smollm2").chat(written)) == ("", written, [])


@pytest.mark.parametrize("name", ["smollm2", "gemma4_v10"])
def test_graders_also_read_the_tags_that_a_prompt_may_ask_for(name):
    answer = Model(name).graded(
        '<think>hm</think><tool_call>{"arguments": {}, "name": "f"}</tool_call>'
    )
    assert (answer.reasoning, answer.thinks_once_and_answers) == ("hm", True)
    assert answer.tool_calls == [{"name": "f", "arguments": {}}]


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("gptoss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a":1}'),
        ("llama3_1", '<|python_tag|>{"name": "f", "parameters": {"a": 1}}'),
        ("llama3_1", '{"parameters": {"a": 1}, "name": "f"}'),
        ("qwen3_coder", "<tool_call><function=f><parameter=a>1</parameter></function></tool_call>"),
    ],
)
def test_a_call_is_read_in_the_spellings_that_models_use(name, written):
    calls = [{"name": "f", "arguments": {"a": 1}}]
    assert joined(Model(name).chat(written, tools=TOOLS)) == ("", "", calls)


@pytest.mark.parametrize(
    "calls",
    [
        '[CALLS] [{% for c in m.tool_calls %}{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}'
        "{{ ', ' if not loop.last }}{% endfor %}]",
        "{% for c in m.tool_calls %}<call>functions.{{ c.function.name }}:{{ loop.index0 }}<args>"
        "{{ c.function.arguments | tojson }}</call>{% endfor %}",
        "{% for c in m.tool_calls %}\nAction: {{ c.function.name }}\nInput: "
        "{{ c.function.arguments | tojson }}{% endfor %}",
    ],
)
def test_a_format_that_no_known_model_has_is_read_from_its_template(calls):
    thought = "{% if m.thinking %}<|open|>mind<|sep|>{{ m.thinking }}<|shut|>{% endif %}"
    body = f"{thought}{{{{ m.content }}}}{{% if m.tool_calls %}}{calls}{{% endif %}}"
    tokens = Tokens(chat_template=TEMPLATE.replace("{{ m.content }}", body))
    made = [call("forecast", {"days": n}) | {"id": f"id{n}"} for n in range(3)]
    [written] = tokens.trained(chat("a", {"content": "<think>hm</think>So.", "tool_calls": made}))
    assert written.startswith("<|open|>mind<|sep|>hm<|shut|>So.")
    read = read_reply_format(tokens.encoder.chat).split(written.removesuffix("<|end|>"), [])
    assert (read.reasoning, read.content, read.calls) == (
        "hm",
        "So.",
        [c["function"] for c in made],
    )


def test_an_empty_system_message_declines_the_jobs_system_prompt():
    assert read_prompt(ASKED, "Be brief.") == [{"role": "system", "content": "Be brief."}, *ASKED]
    assert read_prompt([{"role": "system", "content": ""}, *ASKED], "Be brief.") == ASKED
