"""Every real chat template that trl ships: rows are trained in its form, and replies read back.

What is trained is checked with transformers' own rendering, and with trl's parser where it has one.
"""

import json
from contextlib import suppress
from itertools import product

import pytest
from transformers.utils.chat_parsing import parse_response
from trl.chat_template_utils import add_response_schema

from core.data.example import BadRow
from core.data.replies.probing import read_reply_format
from core.data.template import ThinkingIsOff
from core.errors import TuneryError
from tests.support.conversations import Tokens, call, chat
from tests.support.real_templates import NAMES, tokenizer_and_stops
from tests.support.template_tokens import TOOLS, tokens_for

QUICK = [
    *("deepseek_r1_distill", "gemma4_v10", "glm4_7", "gptoss", "llama3_1", "mistral_medium_3_5"),
    *("nemotron_3_nano", "olmo3_think", "qwen3_5_think", "smolvlm"),
]
CALL = call("forecast", {"city": "São Paulo", "code": "75001", "days": 3}) | {"id": "call00001"}
OTHER_CALL = call("forecast", {"city": "Oslo"}) | {"id": "call00002"}
RESULT = {"role": "tool", "content": "sleet", "tool_call_id": "call00001", "name": "forecast"}
REASONED = {"content": "Bring boots.", "reasoning_content": "It is wet."}
# Each row, with the texts that a template may refuse it for dropping.
ROWS = {
    "plain": (chat("Say red.", "red"), []),
    "turns": (chat("Say red.", "red", "Say blue.", "blue", "Again.", "blue, blue"), []),
    "system": (chat("Say red.", "red", system="Be brief."), ["Be brief."]),
    "reasoning": (chat("Shoes?", REASONED, "Hat?", REASONED), ["It is wet."]),
    "call": (chat("Weather?", {"tool_calls": [CALL]}, RESULT, "Sleet."), ["75001", "sleet"]),
    "tools": (
        chat("Weather?", {"tool_calls": [CALL]}, RESULT, "Sleet.") | {"tools": TOOLS},
        ["Tells the weather.", "75001", "sleet"],
    ),
    "two calls": (chat("Weather?", {"tool_calls": [CALL, OTHER_CALL]}), ["75001", "Oslo"]),
}


def renderings(tokenizer, messages, tools, prompt):
    """Yields what transformers renders, for each way of passing the messages that is in use."""
    for as_parts, as_text, empty in product([False, True], [False, True], ["", None]):
        given = [{"content": ""} | message for message in messages]
        for message in given:
            if reasoning := message.get("reasoning_content"):
                message |= {"thinking": reasoning, "reasoning": reasoning}
            if as_text and "tool_calls" in message:
                message["tool_calls"] = [with_text_arguments(c) for c in message["tool_calls"]]
            text = message["content"]
            message["content"] = [{"type": "text", "text": text}] if as_parts else text or empty
        with suppress(Exception):
            yield tokenizer.apply_chat_template(
                given, tools=tools, add_generation_prompt=prompt, tokenize=False
            )


def with_text_arguments(tool_call):
    function = tool_call["function"]
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return tool_call | {"function": function | {"arguments": arguments}}


def parser_of_trl(name):
    try:
        return add_response_schema(tokenizer_and_stops(name)[0]).response_template
    except ValueError:
        return None


def check_replies(tokens, row, parser):
    tokenizer, messages, tools = tokens.tokenizer, row["messages"], row.get("tools")
    stops = tokenizer.convert_ids_to_tokens(tokens.vocabulary.stop_ids)
    reply_format = read_reply_format(tokens.encoder.chat)
    indices = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for index, (before, reply) in zip(indices, tokens.replies(row), strict=True):
        prompt, message = tokenizer.decode(before), messages[index]
        assert prompt in renderings(tokenizer, messages[:index], tools, prompt=True)
        assert before == tokenizer.encode(prompt, add_special_tokens=False)
        [stop] = [stop for stop in stops for _ in range(reply.count(stop))]
        assert reply.endswith(stop)
        calls = [each["function"] for each in message.get("tool_calls", [])]
        meant = message.get("reasoning_content", ""), message.get("content", ""), calls
        read = reply_format.split(reply_format.opening_in(prompt) + reply.removesuffix(stop), TOOLS)
        assert (read.reasoning or "", read.content, read.calls) == meant
        if parser:
            parsed = parse_response(reply, parser, prefix=prompt, tools=TOOLS)
            reasoning = parsed.get("reasoning_content") or parsed.get("thinking", "")
            calls = [each["function"] for each in parsed.get("tool_calls", [])]
            assert (reasoning, parsed.get("content", "").strip(), calls) == meant


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_each_row_is_trained_in_the_templates_form_or_the_template_drops_it(name):
    by_default, parser = tokens_for(name), parser_of_trl(name)
    for row, droppable in ROWS.values():
        tokens = by_default
        try:
            is_refused = isinstance(tokens.encode(row), BadRow)
        except ThinkingIsOff as advice:
            tokens, is_refused = tokens_for(name, chat_template_args=advice.arguments), False
        except TuneryError:
            is_refused = True
        if is_refused:
            written = renderings(tokens.tokenizer, row["messages"], row.get("tools"), prompt=False)
            assert droppable and not any(all(t in text for t in droppable) for text in written)
            continue
        check_replies(tokens, row, parser)
        if row is ROWS["reasoning"][0]:
            inline = "<think>\nIt is wet.\n</think>\n\nBring boots."
            assert tokens.trained(chat("Shoes?", inline, "Hat?", inline)) == tokens.trained(row)


@pytest.mark.parametrize(
    ("name", "row", "trained"),
    [
        ("deepseek_r1_distill", "red", "\n</think>\n\nred<｜end▁of▁sentence｜>"),
        ("deepseek_r1_distill", "hm\n</think>\n\nred", "hm\n</think>\n\nred<｜end▁of▁sentence｜>"),
        ("gemma4_v10", "red", "red<turn|>"),
        ("nemotron_3_nano", "red", "</think>red<|im_end|>"),
        ("glm4_7", "red", "</think>red<|user|>"),
        (
            "glm4_7",
            {"tool_calls": [call("clock", {})]},
            "</think><tool_call>clock</tool_call><|observation|>",
        ),
        (
            "gptoss",
            "<think>hm</think>red",
            "<|channel|>analysis<|message|>hm<|end|>"
            "<|start|>assistant<|channel|>final<|message|>red<|return|>",
        ),
    ],
)
def test_the_exact_reply_of_models_that_open_with_a_thought(name, row, trained):
    assert tokens_for(name).trained(chat("Say red.", row)) == [trained]


def test_the_token_that_ends_a_call_stops_generation_though_the_model_does_not_list_it():
    tokens = Tokens(tokenizer_and_stops("gptoss")[0], stops=["<|return|>"])
    assert tokens.trained(chat("a", {"tool_calls": [CALL]}))[0].endswith("}<|call|>")
    assert tokens.tokenizer.convert_tokens_to_ids("<|call|>") in tokens.vocabulary.stop_ids


def test_reasoning_is_refused_where_the_spec_turns_thinking_off_and_the_advice_works():
    row = chat("Shoes?", REASONED)
    refused = tokens_for("qwen3", chat_template_args={"enable_thinking": False}).encode(row)
    advice = json.loads(refused.reason.partition('"chat_template_args": ')[2].removesuffix("."))
    assert "It is wet." in tokens_for("qwen3", chat_template_args=advice).trained(row)[0]
