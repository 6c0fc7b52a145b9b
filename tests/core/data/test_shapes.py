"""Rows of every shape become the same canonical examples."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.data.example import BadRow, Example
from core.data.shapes import SAMPLE_ROWS
from core.errors import TuneryError
from tests.support.rows import (
    BAD,
    CHAT,
    GOOD,
    WEATHER,
    assistant,
    convert,
    one,
    seeded,
    system,
    tool,
    user,
)

CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Oslo"}}}


@pytest.mark.parametrize(
    ("row", "shape"),
    [
        ({"messages": CHAT}, "messages"),
        ({"messages": json.dumps(CHAT)}, "messages"),
        ({"messages": repr(CHAT)}, "messages"),
        (
            {"messages": [system(None), user("Hi", name=None), assistant("Hello", weight=1)]},
            "messages",
        ),
        ({"messages": [user([{"type": "text", "text": t} for t in "Hi"]), CHAT[1]]}, "messages"),
        ({"contents": [{"role": "user", "parts": [{"text": "Hi"}]}, CHAT[1]]}, "messages"),
        ({"messages": CHAT, "prompt": "Hi", "answer": "42"}, "messages"),
        ({"messages": CHAT[:1], "response": "Hello"}, "messages"),
        (
            {
                "conversations": [
                    {"from": "human", "value": "Hi"},
                    {"from": "gpt", "value": "Hello"},
                ]
            },
            "sharegpt",
        ),
        ({"instruction": "Hi", "input": "", "output": "Hello", "history": []}, "alpaca"),
        ({"prompt": "Hi", "completion": "Hello"}, "prompt_completion"),
        ({" Question ": "Hi", "ANSWER": "Hello"}, "prompt_completion"),
        ({"input": "Hi", "output": "Hello"}, "prompt_completion"),
        ({"source": "Hi", "target": "Hello"}, "prompt_completion"),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, "prompt_completion"),
        ({"prompt": json.dumps(CHAT[:1]), "completion": json.dumps(CHAT[1:])}, "prompt_completion"),
        ({"prompt": "\n\nHuman: Hi\n\nAssistant:", "response": " Hello"}, "prompt_completion"),
    ],
)
def test_each_spelling_of_a_chat_gives_the_same_messages(row, shape):
    example = one(row)
    assert (example.messages, example.shape) == (CHAT, shape)


def test_alpaca_puts_system_history_and_input_in_order():
    row = {
        "instruction": "Add",
        "input": "1 2",
        "output": 3,
        "system": "S",
        "history": [["Hi", "Hello"]],
    }
    assert one(row).messages == [system("S"), *CHAT, user("Add\n\n1 2"), assistant("3")]


def test_a_system_column_that_starts_after_the_sample_is_used():
    row = {"prompt": "Hi", "completion": "Hello"}
    assert convert(*[row] * SAMPLE_ROWS, row | {"System": "S"})[-1].messages == [system("S"), *CHAT]


def test_the_system_prompt_goes_only_to_rows_without_their_own():
    rows = convert({"messages": CHAT}, {"messages": [system("Own"), *CHAT]}, system_prompt="S")
    assert [row.messages for row in rows] == [[system("S"), *CHAT], [system("Own"), *CHAT]]


def test_weight_zero_and_reasoning_are_kept():
    turns = [user("Hi"), assistant("No", weight=0), user("Again"), assistant("Yes", thinking="Hm")]
    assert one({"messages": turns}).messages == [
        *turns[:3],
        assistant("Yes", reasoning_content="Hm"),
    ]


@pytest.mark.parametrize(
    ("call", "tools"),
    [
        ({"role": "assistant", "tool_calls": [CALL]}, [{"type": "function", "function": WEATHER}]),
        (
            assistant(None, function_call={"name": "weather", "arguments": '{"city": "Oslo"}'}),
            [WEATHER],
        ),
        (
            assistant("", tool_calls=[{"name": "weather", "args": {"city": "Oslo", "days": None}}]),
            [WEATHER],
        ),
        ({"from": "function_call", "value": json.dumps(CALL["function"])}, json.dumps([WEATHER])),
        (
            assistant([{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}]),
            [{"name": "weather", "input_schema": WEATHER["parameters"]}],
        ),
    ],
)
@pytest.mark.parametrize(
    "result",
    [
        tool({"c": 3}),
        {"from": "observation", "value": '{"c": 3}'},
        user([{"type": "tool_result", "content": '{"c": 3}'}]),
    ],
)
def test_each_form_of_tool_use_becomes_openai_form(call, tools, result):
    example = one({"messages": [user("Hi"), call, result], "tools": tools})
    assert example.messages == [user("Hi"), assistant("", tool_calls=[CALL]), tool('{"c": 3}')]
    assert example.tools == [{"type": "function", "function": WEATHER}]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"messages": [user([{"type": "image_url", "image_url": {}}]), CHAT[1]]}, "gives 0"),
        ({"messages": CHAT, "images": ["a.png"]}, "no files came"),
        ({"messages": [CHAT[0], assistant(None)]}, "message 2: The assistant's content is empty"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "'narrator' is unknown"),
        ({"messages": [CHAT[0], assistant("x", weight=0.5)]}, "weight must be 0 or 1"),
        (
            {"messages": [CHAT[0], assistant("", function_call={"name": "f", "arguments": "{"})]},
            "valid JSON",
        ),
        ({"messages": '[{"role": "user", "content": "\\ud83d"}]'}, "half of a character"),
        ({"messages": [system("A"), *CHAT], "system": "B"}, "Two system messages"),
        ({"messages": [system("A")]}, "no request"),
        ({"messages": None}, "is empty"),
        ({"msgs": CHAT}, "has no 'messages'"),
    ],
)
def test_a_malformed_row_is_named_and_its_neighbours_are_kept(row, reason):
    before, bad, after = convert({"messages": CHAT}, row, {"messages": CHAT})
    assert (before.messages, bad.line, after.messages) == (CHAT, 2, CHAT)
    assert reason in bad.reason


def test_rows_that_lost_their_reply_do_not_pass_as_prompts():
    rows = convert(
        {"prompt": "a"}, {"prompt": "b", "completion": " "}, {"prompt": "c", "completion": 0}
    )
    assert [type(row) for row in rows] == [BadRow, BadRow, Example]


def test_prompts_alone_keep_their_columns_for_graders():
    example = one({"prompt": "Hi", "answer": "42", "id": 7}, columns={"completion": ""})
    assert (example.shape, example.messages) == ("prompt", CHAT[:1])
    assert example.columns.items() >= {"answer": "42", "id": 7}.items()


def test_text_beside_a_category_gets_a_mapping_that_works():
    row = {"text": "Hi", "category": "Hello"}
    [piece] = one(row).unused
    assert one(row, columns=json.loads(piece.fix[piece.fix.index("{") : -1])).messages == CHAT


def test_an_object_as_completion_is_trained_as_json_with_a_note():
    notes = []
    example = one({"prompt": "Hi", "completion": {"role": "né"}}, notes=notes)
    assert example.messages[1] == assistant('{"role": "né"}')
    assert "JSON text" in notes[0]


def test_a_reply_that_spells_messages_stays_text():
    assert one({"prompt": "Hi", "output": json.dumps(CHAT)}).messages[1] == assistant(
        json.dumps(CHAT)
    )


@pytest.mark.parametrize(
    "row", [{"id": 1, "Frage": "Hi", "Antwort": "Hello"}, {"n": 1, "log": CHAT}]
)
def test_failed_detection_shows_the_columns_and_a_mapping_that_works(row):
    with pytest.raises(TuneryError) as error:
        convert(row)
    message = error.value.message
    assert error.value.param == "data.columns"
    assert all(f"'{column}'" in message for column in row)
    mapping = json.loads(message[message.index("{") : message.index("}") + 1])
    assert one(row, columns=mapping).messages == CHAT


def test_a_template_builds_the_prompt_from_columns():
    row = {"Ticket text": "{x}", "n": 2, "category": "card", "input": "unused"}
    example = one(row, prompt_template="{{{ticket text}}} {n}", columns={"completion": "category"})
    assert example.messages == [user("{{x}} 2"), assistant("card")]


@pytest.mark.parametrize(
    ("options", "message", "param"),
    [
        (
            {"columns": {"completion": "catgory"}},
            "Did you mean 'category'",
            "data.columns.completion",
        ),
        ({"columns": {"text": "text", "completion": "category"}}, "together", "data.columns"),
        ({"columns": {"prompt": "text", "completion": "text"}}, "two roles", "data.columns"),
        ({"columns": {"prompt": "text", "chosen": "category"}}, "rejected", "data.columns"),
        ({"prompt_template": "{text.__class__}"}, "not a column", "data.prompt_template"),
        ({"prompt_template": "Classify {{text}}"}, "names no column", "data.prompt_template"),
        ({"prompt_template": "{text} }"}, "brace", "data.prompt_template"),
        ({"system_prompt": "S"}, "plain documents", "data.system_prompt"),
    ],
)
def test_options_that_cannot_be_honoured_are_refused(options, message, param):
    with pytest.raises(TuneryError, match=message) as error:
        convert({"text": "Hi", "category": "card"}, **options)
    assert error.value.param == param


OPEN = "\n\nHuman: Hi\n\nAssistant:"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Help yourself"},
        {"instruction": "Hi", "output": "Other", "chosen": "Hello", "rejected": "Help yourself"},
        {"prompt": CHAT[:1], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": CHAT, "rejected": [CHAT[0], BAD]},
        {"chosen": json.dumps(CHAT), "rejected": json.dumps([CHAT[0], BAD])},
        {"prompt": "Hi", "messages": CHAT, "chosen": CHAT, "rejected": [CHAT[0], BAD]},
        {"conversations": [{"from": "human", "value": "Hi"}], "chosen": GOOD, "rejected": BAD},
        {
            "input": {"messages": CHAT[:1]},
            "preferred_output": [GOOD],
            "non_preferred_output": [BAD],
        },
        {"chosen": f"{OPEN} Hello", "rejected": f"{OPEN} Help yourself"},
        {"prompt": OPEN, "chosen": " Hello", "rejected": " Help yourself"},
        {"prompt": "Hi", "ranked": ["Hello", "Help yourself"]},
        {
            "prompt": "Hi",
            "ranked": [{"text": "Help yourself", "rank": 2}, {"text": "Hello", "rank": 1}],
        },
    ],
)
def test_each_spelling_of_a_preference_gives_the_same_replies(row):
    example = one(row)
    assert (example.messages, example.replies) == (CHAT[:1], [[GOOD], [BAD]])


def test_equal_sides_are_left_for_the_plan_to_count():
    assert one({"chosen": CHAT, "rejected": CHAT}).replies == [[GOOD], [GOOD]]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"chosen": CHAT, "rejected": [user("Bye"), BAD]}, "part or end at turn 1"),
        ({"chosen": CHAT, "rejected": [CHAT[0], BAD, user("So?")]}, "start and end"),
        ({"prompt": "Other", "chosen": CHAT, "rejected": [CHAT[0], BAD]}, "not in them"),
        ({"prompt": "Hi", "ranked": ["Hello"]}, "two or more"),
        ({"prompt": "Hi", "ranked": [{"text": t, "score": 1} for t in "ab"]}, "its own number"),
    ],
)
def test_replies_that_cannot_be_compared_are_bad_rows(row, reason):
    assert reason in convert(row)[0].reason


def test_labels_mark_the_last_reply():
    example = one({"messages": [*CHAT, *CHAT], "label": False})
    assert (example.messages, example.replies, example.label) == ([*CHAT, CHAT[0]], [[GOOD]], False)
    labels = ["TRUE", "0", "good", "maybe"]
    rows = convert(*({"prompt": "Hi", "completion": "Hello", "label": label} for label in labels))
    assert [getattr(row, "label", "bad row") for row in rows] == [True, False, True, "bad row"]


def test_a_class_in_a_label_column_is_not_taken_for_good_or_bad():
    example = one({"prompt": "Hi", "completion": "Hello", "label": "greeting"})
    assert (example.label, [piece.path for piece in example.unused]) == (None, [("label",)])


def transcript(messages):
    speakers = {"user": "Human", "assistant": "Assistant"}
    return "".join(f"\n\n{speakers[turn['role']]}: {turn['content']}" for turn in messages)


utterances = st.text("ab :\n", max_size=4)
exchanges = st.lists(st.tuples(utterances.map(user), utterances.map(assistant)), max_size=2)


@seeded
@given(exchanges, utterances, utterances, exchanges)
def test_the_prompt_and_each_side_rebuild_their_transcript(earlier, good, bad, later):
    prompt = [*sum(earlier, ()), user("Hi")]
    chosen = transcript([*prompt, assistant(good)])
    rejected = transcript([*prompt, assistant(bad), *sum(later, ())])
    example = one({"chosen": chosen, "rejected": rejected})
    assert example.messages == prompt
    assert [transcript(example.messages + side) for side in example.replies] == [chosen, rejected]


keys = st.sampled_from(
    ["role", "content", "type", "text", "name", "function", "tool_calls", "messages", "rank"]
) | st.sampled_from(["value", "masked", "train_detail", "functionCall", "toolResult", "summary"])
kinds = ["text", "reasoning", "tool_call", "tool_result", "function_call_output"]
leaves = st.sampled_from([None, "", "x", "user", "assistant", "[{", 0, 1.5, True, OPEN, *kinds])
junk = st.recursive(
    leaves | st.sampled_from([CHAT, GOOD, CALL]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)
SOUND_ROWS = [
    {"messages": CHAT, "tools": [WEATHER], "system": "S", "label": True},
    {"instruction": "Hi", "input": "x", "output": "Hello", "history": [["a", "b"]]},
    {"prompt": "Hi", "chosen": "a", "rejected": "b"},
    {"prompt": "Hi", "ranked": ["a", "b"]},
    {"text": "Hi"},
]


@seeded
@given(st.sampled_from(SOUND_ROWS), junk)
def test_any_value_in_any_column_gives_one_result_for_each_row(sound, value):
    for column in sound:
        results = convert(sound, sound | {column: value}, sound)
        assert [result.line for result in results] == [1, 2, 3]
        assert results[2].messages == one(sound).messages
        assert all(isinstance(m["content"], str) for m in getattr(results[1], "messages", ()))
