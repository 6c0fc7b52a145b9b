"""An episode's prompts, against what each family's own template renders for the conversation."""

from datetime import datetime
from itertools import compress

import pytest

from core.data.transcript import EpisodeFormat, Transcript
from core.episodes.messages import replies_to
from tests.support.conversations import call
from tests.support.rig import further
from tests.support.template_tokens import TOOLS, tokens_for

NOW = datetime(2031, 2, 3)
ASK = [{"role": "user", "content": "Shoes?"}]
THINKING = {"enable_thinking": True}


def said(content="", city=None, thought=None):
    message = {"role": "assistant", "content": content}
    if city:
        message["tool_calls"] = [call("forecast", {"city": city}) | {"id": "call00000"}]
    return message | ({"reasoning_content": thought} if thought else {})


def start(name, arguments=None):
    tokens = tokens_for(name, chat_template_args=arguments or {})
    episode_format = EpisodeFormat(tokens.tokenizer, tokens.vocabulary, NOW)
    return tokens.tokenizer, episode_format, Transcript(episode_format, ASK, TOOLS)


def letter_by_letter(tokenizer, text):
    """Returns ids that the tokenizer would never choose, as a model may sample them."""
    ids = []
    for token in tokenizer.encode(text, add_special_tokens=False):
        is_marker = token in tokenizer.added_tokens_decoder
        pieces = list(tokenizer.convert_ids_to_tokens(token))
        ids += [token] if is_marker else tokenizer.convert_tokens_to_ids(pieces)
    return ids


def play(name, arguments, thinks):
    """Plays two tool calls, a completion that the user answers, a third call and a completion."""
    tokenizer, episode_format, transcript = start(name, arguments)
    turns = [
        said(city="red cat", thought=thinks and "The bird sings."),
        said(city="green dog", thought=thinks and "The dog sleeps."),
        said("Say blue today.", thought=thinks and "The cat runs."),
        said(city="blue bird", thought=thinks and "The bird sleeps."),
        said("Say red.", thought=thinks and "The dog runs."),
    ]
    messages, sampled = list(ASK), []
    for number, message in enumerate(turns):
        expected = episode_format.chat.text(messages, TOOLS, prompt=True)
        assert tokenizer.decode(transcript.prompt) == expected
        written = episode_format.chat.turn([*messages, message], TOOLS)
        sampled.append(letter_by_letter(tokenizer, written.reply))
        assert sampled[-1] != tokenizer.encode(written.reply, add_special_tokens=False)
        turn = transcript.add_completion(sampled[-1], written.reply.removesuffix(written.stop))
        assert transcript.sequences[-1].ids == transcript.prompt + sampled[-1]
        assert ("tool_calls" in turn.message) == ("tool_calls" in message)
        role = "tool" if "tool_calls" in message else "user"
        replies = replies_to(turn.message, [{"role": role, "content": f'It is "wet" {number}.'}])
        transcript.add_replies(replies)
        messages += [turn.message, *replies]
    trained = [token for s in transcript.sequences for token in compress(s.ids, s.trained)]
    assert trained == [token for ids in sampled for token in ids]
    assert holds(transcript.prompt, letter_by_letter(tokenizer, "Say blue today."))
    return tokenizer.decode(transcript.prompt), transcript


def holds(ids, part):
    return any(ids[at : at + len(part)] == part for at in range(len(ids)))


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("qwen3_5_think", None),
        ("gemma4_v10", THINKING),
        ("gptoss", None),
        further("qwen3", None),
        further("qwen3_6", None),
        further("gemma4", THINKING),
        further("glm4_7", None),
        further("nemotron_3_nano", None),
    ],
)
def test_earlier_thinking_is_dropped_as_the_template_does_and_the_other_ids_stay(name, arguments):
    last_prompt, transcript = play(name, arguments, thinks=True)
    assert "The bird sings." not in last_prompt
    assert len(transcript.sequences) == 2  # Tool calls continue a sequence, and the user ends it.


@pytest.mark.parametrize(
    "name",
    [
        "qwen3_5_nothink",
        *map(further, ["gemma4_v10", "gptoss", "qwen2_5", "llama3_1", "mistral_medium_3_5"]),
    ],
)
def test_without_thinking_each_prompt_is_the_templates_too(name):
    play(name, None, thinks=None)


def test_the_template_gets_the_plans_date():
    tokenizer, _, transcript = start("gptoss")
    assert "2031-02-03" in tokenizer.decode(transcript.prompt)


def test_a_call_as_gpt_oss_really_writes_it_is_read_and_stays_as_written():
    tokenizer, _, transcript = start("gptoss")
    text = (
        "<|channel|>analysis<|message|>Look.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.forecast <|constrain|>json<|message|>{"city":"Oslo"}'
    )
    ids, before = letter_by_letter(tokenizer, text + "<|call|>"), transcript.prompt
    turn = transcript.add_completion(ids, text)
    transcript.add_replies(replies_to(turn.message, [{"role": "tool", "content": "sleet"}]))
    assert transcript.prompt[: len(before + ids)] == before + ids
    assert tokenizer.decode(transcript.prompt[len(before + ids) :]) == (
        '<|start|>functions.forecast to=assistant<|channel|>commentary<|message|>"sleet"<|end|>'
        "<|start|>assistant"
    )


@pytest.mark.parametrize(
    "name, text, is_broken",
    [
        ("qwen2_5", '<tool_call>\n{"name": "forecast", "arguments": {\n</tool_call>', True),
        ("qwen2_5", "No tool is needed <", False),
        ("gemma4_v10", "<|tool_call>call:forecast{city:", True),
        further("llama3_1", '{"name": "forecast", "parameters"', True),
        further("llama3_1", '{"name": "Oslo", "weather": "sleet"}', False),
    ],
)
def test_a_call_that_cannot_be_read_is_told_from_plain_text(name, text, is_broken):
    tokenizer, _, transcript = start(name)
    turn = transcript.add_completion(letter_by_letter(tokenizer, text), text)
    assert "tool_calls" not in turn.message
    assert turn.has_broken_call == is_broken
