"""Tokens and masks: what reaches the trainer, for each way that it is known to go wrong."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.data.example import BadRow
from core.data.tokens import Encoded, LeftOut
from core.data.vocabulary import fit_vocabulary
from core.engine.batches import collate
from core.errors import TuneryError
from core.spec.job import JobSpec
from tests.support.conversations import REAL_TEMPLATES, Tokens, call, chat
from tests.support.tiny import MARKERS, TEMPLATE, make_tokenizer

CHATML = ["<|im_start|>", "<|im_end|>"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "d",
            "parameters": {"type": "object", "properties": {}},
        },
    }
    for name in ("weather", "clock")
]


def real(name, markers, **options):
    template = (REAL_TEMPLATES / f"{name}.jinja").read_text()
    return Tokens(make_tokenizer(template=template, markers=markers), **options)


def test_the_terminator_is_trained_when_it_is_also_the_padding():
    tokens = Tokens(make_tokenizer(eos_token="<|end|>", pad_token="<|end|>"))
    rows = [tokens.sequences(chat("hi", reply))[0] for reply in ("red", "red green blue")]
    examples = [{"input_ids": [row.ids], "trained": [row.trained]} for row in rows]
    batch = collate(examples, tokens.tokenizer.pad_token_id)
    assert (batch["labels"] == tokens.tokenizer.pad_token_id).sum(dim=1).tolist() == [1, 1]
    assert batch["attention_mask"].sum(dim=1).tolist() == [len(row.ids) for row in rows]


@pytest.mark.parametrize("reply", ["red", "red<|end|>", "red</s>", "red<|end|></s>\n"])
def test_a_reply_ends_in_exactly_one_terminator(reply):
    assert Tokens().trained(chat("hi", reply)) == ["red<|end|>"]


def test_a_stop_token_inside_a_reply_is_refused():
    assert "stop token </s> before its end" in Tokens().encode(chat("hi", "a</s>b")).reason


def test_a_template_that_ends_no_reply_gets_the_models_eos():
    template = "{% for m in messages %}[{{ m.role }}] {{ m.content }}\n{% endfor %}"
    template += "{{ '[assistant]' if add_generation_prompt }}"
    tokens = Tokens(chat_template=template)
    assert tokens.trained(chat("a", "red", "b", "blue")) == [" red</s>", " blue</s>"]
    assert any("the chat template does not" in note for note in tokens.notes)


@pytest.mark.parametrize("template", [None, "chatml", "plain", "raw"])
@pytest.mark.parametrize("has_bos", [True, False])
def test_there_is_one_leading_bos_if_the_tokenizer_uses_one(template, has_bos):
    tokens = Tokens(make_tokenizer(bos=has_bos), chat_template=template)
    for row in (chat("hi", "red"), {"text": "red"}, *([{"text": "<s>red</s>"}] * has_bos)):
        text = tokens.text(row)
        assert (text.startswith("<s>"), text.count("<s>")) == (has_bos, has_bos)
        assert text.count("</s>") <= 1


def test_a_special_token_outside_the_embedding_makes_it_grow():
    tokenizer = make_tokenizer(pad_token="<pad>")
    spec = JobSpec.model_validate({"model": "m", "data": {"train": "f"}})
    vocabulary = fit_vocabulary(tokenizer, spec, len(tokenizer) - 1, [5], [].append)
    assert (vocabulary.added_tokens, vocabulary.embedding_rows) == (["<pad>"], len(tokenizer))
    assert vocabulary.trained_token_ids == [tokenizer.pad_token_id]


def test_a_row_with_a_token_outside_the_embedding_is_refused():
    tokens = Tokens()
    tokens.tokenizer.add_tokens(["<image>"])
    assert (
        "<image>, which the model has no embedding for"
        in tokens.encode(chat("<image>", "a")).reason
    )


def test_truncation_counts_its_cost_and_never_leaves_a_row_without_labels():
    whole = Tokens().sequences(chat("hi", "red green blue cat"))[0]
    prompt = whole.trained.index(True)
    cut = Tokens(max_length=prompt + 2).encode(chat("hi", "red green blue cat"))
    assert cut.examples[0][0].ids == whole.ids[: prompt + 2]
    assert cut.cut_tokens == cut.cut_trained_tokens == len(whole.ids) - prompt - 2
    assert Tokens(max_length=prompt).encode(chat("hi", "red")).examples == []


@pytest.mark.parametrize("spaces", ["bytes", "metaspace"])
def test_a_merge_across_the_prompts_end_does_not_move_the_mask(spaces):
    tokens = Tokens(make_tokenizer(spaces=spaces), chat_template="raw")
    encode = tokens.tokenizer.encode
    assert encode("Say green")[: len(encode("Say gre"))] != encode("Say gre")
    [(before, reply)] = tokens.replies({"prompt": "Say gre", "completion": "en cat"})
    assert (before, reply) == (tokens.inference_ids(chat("Say gre")["messages"]), "en cat</s>")


def test_a_template_that_rewrites_earlier_turns_loses_no_reasoning():
    tokens = real("qwen3", CHATML)
    row = chat("a", {"content": "red", "reasoning_content": "why"}, "b", "<think>how</think>blue")
    assert tokens.trained(row) == [
        "<think>\nwhy\n</think>\n\nred<|im_end|>",
        "<think>\nhow\n</think>\n\nblue<|im_end|>",
    ]
    assert tokens.replies(row)[1][0] == tokens.inference_ids(row["messages"][:3])


def test_text_that_a_template_cuts_from_a_reply_is_reported():
    cutting = TEMPLATE.replace("m.content", "m.content.split('---')[-1]")
    refused = Tokens(chat_template=cutting).encode(chat("a", "why---red"))
    assert "leaves part of the reply out" in refused.reason and "chatml" in refused.reason


@pytest.mark.parametrize(
    ("opening", "plain", "reasoned"),
    [
        ("<think>", "</think>red", "why</think>red"),
        ("<thought>\n", "\n</thought>\n\nred", "why\n</thought>\n\nred"),
        ("Reply: ", "red", "<think>why</think>red"),
    ],
)
def test_a_reply_follows_whatever_the_prompt_opens_it_with(opening, plain, reasoned):
    tokens = Tokens(
        chat_template=TEMPLATE.replace("\n{% endif", f"\n{opening}{{{{ '' }}}}{{% endif")
    )
    prompt = tokens.inference_ids(chat("a")["messages"])
    assert tokens.tokenizer.decode(prompt).endswith(opening)
    assert tokens.replies(chat("a", "red")) == [(prompt, f"{plain}<|end|>")]
    assert tokens.replies(chat("a", "<think>why</think>red")) == [(prompt, f"{reasoned}<|end|>")]


def test_a_template_may_open_every_thought_and_leave_its_closing_to_the_content():
    opening = TEMPLATE.replace(
        "{{ m.content }}", "{{ '<think>' * (m.role != 'user') + m.content }}"
    )
    tokens = Tokens(chat_template=opening.replace("\n{% endif", "\n<think>{% endif"))
    assert tokens.trained(chat("a", "why</think>red")) == ["why</think>red<|end|>"]


@pytest.mark.parametrize(
    ("name", "markers", "terminator"),
    [
        ("llama3_1", ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], "<|eot_id|>"),
        ("gemma3", ["<start_of_turn>", "<end_of_turn>"], "<end_of_turn>"),
        ("phi3", MARKERS, "<|end|>"),
        ("qwen2_5", CHATML, "<|im_end|>"),
        ("mistral", ["[INST]", "[/INST]"], "</s>"),
        ("mistral_v2", ["[INST]", "[/INST]"], "</s>"),
    ],
)
def test_real_templates_train_each_reply_after_the_ids_that_inference_makes(
    name, markers, terminator
):
    tokens, row = (
        real(name, markers),
        chat("Say red", "red", "Say blue", "blue", system="Be short."),
    )
    assert [text.strip() for text in tokens.trained(row)] == [
        f"red{terminator}",
        f"blue{terminator}",
    ]
    for (before, _), end in zip(tokens.replies(row), (2, 4), strict=True):
        assert before == tokens.inference_ids(row["messages"][:end])


@pytest.mark.parametrize("template", ["chatml", "plain"])
def test_a_tool_call_has_its_own_keys_and_string_arguments_equal_objects(template):
    def row(write):
        calls = [call("weather", write({"city": "Köln"})), call("clock", write({"zone": 1}))]
        result = {"role": "tool", "content": "sunny"}
        return chat("a", {"content": None, "tool_calls": calls}, result, "warm") | {"tools": TOOLS}

    tokens = Tokens(chat_template=template)
    assert tokens.sequences(row(json.dumps)) == tokens.sequences(row(dict))
    calls, answer = tokens.trained(row(dict))
    assert '{"name": "weather", "arguments": {"city": "Köln"}}' in calls
    assert '{"name": "clock", "arguments": {"zone": 1}}' in calls
    assert "sunny" in tokens.text(row(dict)) and "sunny" not in calls + answer


def test_a_template_that_wants_arguments_as_text_gets_json():
    template = TEMPLATE.replace(
        "{{ m.content }}",
        "{{ m.content }}{% for c in m.tool_calls or [] %}"
        "{{ c.function.name }}{{ c.function.arguments }}{% endfor %}",
    )
    row = chat("a", {"tool_calls": [call("clock", {"zone": "CET"})]})
    assert Tokens(chat_template=template).trained(row) == ['clock{"zone": "CET"}<|end|>']


def test_null_absent_and_empty_content_agree_and_parts_equal_the_string():
    tokens, calls = Tokens(chat_template="chatml"), {"tool_calls": [call("clock", {})]}
    texts = {
        tokens.text(chat("a", calls | extra)) for extra in ({}, {"content": None}, {"content": ""})
    }
    assert len(texts) == 1 and "None" not in texts.pop()
    parts = {"content": [{"type": "text", "text": "Say red"}]}
    assert tokens.sequences(chat(parts, "red", system="s")) == tokens.sequences(
        chat("Say red", "red", system="s")
    )


@pytest.mark.parametrize(
    ("part", "row"),
    [
        ("tool definitions", chat("a", "b") | {"tools": TOOLS}),
        ("tool calls", chat("a", {"tool_calls": [call("clock", {})]})),
        ("reasoning", chat("a", {"content": "b", "reasoning_content": "why"})),
        ("system messages", chat("a", "b", system="s")),
    ],
)
def test_what_a_template_drops_fails_the_plan_and_names_one_that_keeps_it(part, row):
    no_system = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with pytest.raises(TuneryError, match=f"drops or refuses {part}.*chatml"):
        Tokens(chat_template=no_system).encode(row)
    assert isinstance(Tokens(chat_template="chatml").encode(row), Encoded)


def test_a_template_that_keeps_only_the_first_of_several_calls_fails_the_plan():
    calls = [call("weather", {"city": city}) for city in ("Paris", "Rome")]
    tokens = real("gptoss", ["<|start|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"])
    with pytest.raises(TuneryError, match="several tool calls in one reply"):
        tokens.encode(chat("a", {"tool_calls": calls}))


def test_a_row_formatted_by_hand_keeps_one_bos_and_bos_cannot_be_swapped():
    row = {"prompt": "<s>[INST] a [/INST]", "completion": "red</s>"}
    assert Tokens(chat_template="raw").text(row) == "<s>[INST] a [/INST]red</s>"
    with pytest.raises(TuneryError, match="starts all text with <s>"):
        Tokens(special_tokens={"bos": "<B>"})


def test_weight_zero_stays_as_untrained_context():
    row = chat("a", {"content": "red", "weight": 0}, "b", "blue")
    assert Tokens().trained(row) == ["blue<|end|>"] and "red<|end|>" in Tokens().text(row)
    assert isinstance(Tokens().encode(chat("a", {"content": "red", "weight": 0})), LeftOut)


def test_sft_trains_on_the_chosen_side_and_on_good_replies_alone():
    prompt = chat("a", "red", "b")["messages"]
    assert Tokens().trained({"prompt": prompt, "chosen": "blue", "rejected": "cat"}) == [
        "blue<|end|>"
    ]
    assert Tokens().trained({"prompt": "a", "completion": "red", "label": True}) == ["red<|end|>"]
    assert isinstance(
        Tokens().encode({"prompt": "a", "completion": "red", "label": False}), LeftOut
    )
    assert isinstance(Tokens().encode({"prompt": "a"}), BadRow)


@pytest.mark.parametrize(
    ("template", "problem"),
    [
        ("chatlm", "Did you mean 'chatml'"),
        ("{% for m in messages %}", "syntax error on line 1"),
        ("{{ 'fixed' }}", "does not write the messages"),
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "ran for over",
        ),
        ("{{ 9 ** (9 ** 9) }}", "ran for over"),
        ("{{ messages[0].content * 20000000 }}", "wrote over"),
    ],
)
def test_a_bad_template_is_refused_with_its_cause(template, problem, monkeypatch):
    monkeypatch.setattr(
        "core.data.template.RENDER_SECONDS", 0.3 if problem == "ran for over" else 5
    )
    with pytest.raises(TuneryError, match=problem):
        Tokens(chat_template=template)


def test_a_misspelt_template_argument_is_refused():
    with pytest.raises(TuneryError, match="Did you mean 'enable_thinking'"):
        real("qwen3", CHATML, chat_template_args={"enable_thinkng": False})


TEXT = st.lists(
    st.sampled_from(["red", " ", "gre", "en", "\n", "Say", ".", ":", "7"]), max_size=6
).map(lambda parts: "".join([*parts, "x"]))


@pytest.mark.parametrize("spaces", ["bytes", "metaspace"])
@pytest.mark.parametrize("template", [None, "chatml", "plain", "raw"])
def test_property_each_reply_is_trained_whole_after_inferences_ids(spaces, template):
    tokens = Tokens(make_tokenizer(spaces=spaces), chat_template=template)

    @settings(derandomize=True, deadline=None, max_examples=30, database=None)
    @given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3))
    def holds(exchanges):
        row = chat(*(text for exchange in exchanges for text in exchange))
        for index, ((before, text), (_, reply)) in enumerate(
            zip(tokens.replies(row), exchanges, strict=True)
        ):
            assert before == tokens.inference_ids(row["messages"][: 2 * index + 1])
            assert text == " " * (template == "plain") + reply + tokens.vocabulary.terminator

    holds()


@pytest.mark.parametrize("has_bos", [True, False])
def test_property_a_long_document_is_cut_into_pieces_that_train_each_token_once(has_bos):
    tokenizer = make_tokenizer(bos=has_bos)

    @settings(derandomize=True, deadline=None, max_examples=30, database=None)
    @given(st.lists(TEXT, min_size=1, max_size=9).map(" ".join), st.integers(2, 12))
    def holds(text, max_length):
        pieces = Tokens(tokenizer, max_length=max_length).sequences({"text": text})
        trained = [
            i for piece in pieces for i, on in zip(piece.ids, piece.trained, strict=True) if on
        ]
        assert trained == tokenizer.encode(text + "</s>")[1:]
        assert all(
            len(piece.ids) <= max_length and (piece.ids[0] == 0) == has_bos for piece in pieces
        )

    holds()
