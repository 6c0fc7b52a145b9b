"""Rows in the formats of other tools become the same examples, with nothing left over."""

import json

import pytest

from tests.support.rows import (
    BAD,
    CHAT,
    GOOD,
    WEATHER,
    assistant,
    convert,
    one,
    system,
    tool,
    turn,
    user,
)
from tests.support.vendor_rows import (
    ANTHROPIC,
    BEDROCK,
    GEMINI,
    LLAMA_FACTORY,
    RESPONSES,
    SUNNY,
    call,
    parts,
)

HARMONY = {
    "functions": [WEATHER],
    "messages": [
        {"role": "developer", "content": "Be brief."},
        user("Hi"),
        assistant("Ask.", channel="analysis"),
        {"role": "assistant", "tool_calls": [call("Oslo", id="c1")]},
        tool([{"type": "tool-result", "result": SUNNY}], tool_call_id="c1"),
        assistant("Sun.", channel="final"),
    ],
}


@pytest.mark.parametrize("row", [RESPONSES, GEMINI, BEDROCK, ANTHROPIC, LLAMA_FACTORY, HARMONY])
def test_each_vendors_tool_use_gives_the_same_conversation(row):
    example = one(row)
    assert example.messages == [
        system("Be brief."),
        user("Hi"),
        assistant("", reasoning_content="Ask.", tool_calls=[call("Oslo", id="c1")]),
        tool(SUNNY, tool_call_id="c1"),
        assistant("Sun."),
    ]
    assert (example.tools, example.unused) == ([{"type": "function", "function": WEATHER}], [])


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [turn("System")("S"), turn("User")("Hi"), turn("Chatbot")("Hello")]},
        {
            "system": "S",
            "prompt": [{"role": "USER", "message": "Hi"}],
            "completion": {"role": "CHATBOT", "message": "Hello"},
        },
        {
            "instructions": "S",
            "input": [user([{"type": "input_text", "text": "Hi"}])],
            "output": [assistant([{"type": "output_text", "text": "Hello"}], type="message")],
        },
        {"instructions": "S", "input": CHAT[:1], "output": "Hello"},
        {"instructions": "S", "input": json.dumps(CHAT[:1]), "output": json.dumps(CHAT[1:])},
        {"system_instruction": {"parts": {"text": "S"}}, "contents": CHAT},
        {"system": "S", "conversation": [{"human": "Hi", "assistant": "Hello"}]},
        {"conversation": [{"system": "S", "input": "Hi", "output": "Hello"}]},
        {
            "messages": [
                system("S", masked=True),
                user([{"type": "text", "content": "Hi"}], masked=True, eot=True, ipython=False),
                assistant([{"type": "text", "content": "Hello"}], masked=False),
            ]
        },
    ],
)
def test_each_vendors_chat_gives_the_same_messages(row):
    example = one(row)
    assert (example.messages, example.unused) == ([system("S"), *CHAT], [])


def test_instructions_beside_plain_text_stay_part_of_the_prompt():
    row = {"instructions": "Sum up.", "input": json.dumps(CHAT), "output": "A greeting."}
    assert one(row).messages[0] == user(f"Sum up.\n\n{json.dumps(CHAT)}")


def test_calls_that_follow_one_another_are_one_turn():
    calls = [
        {"role": "tool_call", "content": json.dumps(call(city)["function"])}
        for city in ("Oslo", "Rome")
    ]
    assert one({"messages": [user("Hi"), assistant("Wait."), *calls]}).messages[1:] == [
        assistant("Wait.", tool_calls=[call("Oslo"), call("Rome")])
    ]


def test_a_built_in_tools_call_is_refused_and_not_trained_as_json():
    output = [{"type": "web_search_call", "id": "w1"}, assistant("Sun.", type="message")]
    assert "'web_search_call'" in convert({"input": "Hi", "output": output})[0].reason


@pytest.mark.parametrize(
    "data", [[{"type": "reasoning", "content": "x"}], {"from": "Ann", "message": "Hi"}]
)
def test_a_completion_that_only_resembles_messages_is_trained_as_json(data):
    assert one({"prompt": "Hi", "completion": data}).messages[1] == assistant(json.dumps(data))


HISTORY = [user("Who?"), assistant("Me.")]
PROMPT = [system("S"), *HISTORY, CHAT[0]]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*PROMPT, GOOD], "rejected_response": BAD["content"]},
        {"messages": [*PROMPT, GOOD], "rejected_response": [BAD]},
        {"messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD]},
        {"chosen_messages": [*PROMPT, GOOD], "rejected_messages": [*PROMPT, BAD]},
        {
            "system": "S",
            "history": [["Who?", "Me."]],
            "query": "Hi",
            "response": "Hello",
            "rejected_response": BAD["content"],
        },
        {"prompt": PROMPT, "chosen": CHAT, "rejected": [CHAT[0], BAD]},
        {"prompt": PROMPT, "chosen": [PROMPT[0], *CHAT], "rejected": [PROMPT[0], CHAT[0], BAD]},
        {"messages": [*PROMPT, GOOD], "chosen": CHAT, "rejected": [CHAT[0], BAD]},
        {
            "contents": PROMPT,
            "completions": [
                {"score": 0, "completion": parts("model", {"text": BAD["content"]})},
                {"score": 1, "completion": parts("model", {"text": "Hello"})},
            ],
        },
    ],
)
def test_each_vendors_pair_keeps_its_whole_prompt(row):
    example = one(row)
    assert (example.messages, example.replies, example.unused) == (PROMPT, [[GOOD], [BAD]], [])


def test_a_rejected_column_that_holds_a_verdict_makes_no_pair():
    assert one({"prompt": "Hi", "response": "Hello", "rejected": "no"}).messages == CHAT


def spans(*given):
    return [{"begin_offset": begin, "end_offset": end, "train": on} for begin, end, on in given]


def text(value, **flags):
    return {"type": "text", "text": value, **flags}


@pytest.mark.parametrize(
    ("reply", "is_trained"),
    [
        *(
            (assistant("Hello", **{key: on}), on)
            for key in ("train", "loss")
            for on in (True, False)
        ),
        (assistant("Hello", masked=True), False),
        (assistant("Hello", masked=False), True),
        (assistant("Hello", loss_scale=0.0), False),
        (assistant("Hello", lossWeight=1.0), True),
        (assistant("Hello", step_loss_mask=0, weight="0"), False),
        (assistant("Hello", loss=None, training_notes="checked"), True),
        (assistant("Hello", train_detail=spans((0, 1, True), (2, 4, True))), True),
        (assistant("Hello", train_detail=spans((0, 4, False))), False),
        (assistant([text("Hel", train=False), text("lo", weight=0)]), False),
        (assistant([text("Hel", train=True), text("lo")]), True),
        (assistant([text("Hel"), text("lo")], loss=False), False),
    ],
)
def test_a_loss_flag_with_a_clear_meaning_is_honoured(reply, is_trained):
    expected = GOOD if is_trained else assistant("Hello", weight=0)
    assert one({"messages": [CHAT[0], reply]}).messages[1] == expected


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (assistant("Hello", loss_scale=2.0), "loss_scale must be 0 or 1"),
        (assistant("Hello", weight=-1), "weight must be 0 or 1"),
        (assistant("Hello", loss_mask=[0, 1]), "loss_mask must be 0 or 1"),
        (assistant("Hello", mask=True), "'mask' looks like a loss flag"),
        (assistant("Hello", token_weights=[1, 0]), "looks like a loss flag"),
        (assistant("Hello", masked=True, weight=1), "'masked' and 'weight' disagree"),
        (assistant("Hello", train_detail=spans((0, 1, False), (2, 4, True))), "Only a part"),
        (assistant("Hello", train_detail=spans((2, 4, True))), "Only a part"),
        (assistant("Hello", train_detail=["all"]), "must list objects"),
        (assistant([text("Hel", train=False), text("lo")]), "Only a part"),
        (assistant([text("", train=False)], tool_calls=[call("Oslo")]), "Only a part"),
        (assistant([text("Hello", train=True)], train=False), "Keep one"),
    ],
)
def test_a_loss_flag_that_cannot_be_honoured_is_refused(reply, reason):
    assert reason in convert({"messages": [CHAT[0], reply]})[0].reason
