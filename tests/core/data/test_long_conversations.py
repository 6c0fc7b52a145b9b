"""Long conversations: rendering them in windows changes no token, and the work stays linear."""

import random

import pytest

from core.data import dialect, segments
from tests.support.conversations import Tokens, call, chat
from tests.support.template_tokens import tokens_for
from tests.support.tiny import TEMPLATE, WORDS

# It numbers the turns, which a window of a few messages gets wrong.
NUMBERING = TEMPLATE.replace("<|end|>\n", "<|end|>\n{{ loop.index }}")


def tokens_of(template, max_length):
    if template in ("raw", NUMBERING):
        return Tokens(chat_template=template, max_length=max_length)
    return tokens_for(template, max_length=max_length)


def conversation(questions, *, is_agent):
    """An agent thinks and calls tools, and some of its turns are context only."""
    draw, messages = random.Random(0), [{"role": "system", "content": "Be brief."}]
    for _ in range(questions):
        messages.append({"role": "user", "content": "Say gre" + draw.choice(["", "en cat"])})
        for _ in range(draw.randrange(5) * is_agent):
            calls = [call("clock", {"zone": draw.choice(WORDS)})]
            messages.append({"role": "assistant", "reasoning_content": "Ask.", "tool_calls": calls})
            messages.append({"role": "tool", "content": draw.choice(WORDS)})
        reply = {"role": "assistant", "content": "en " + draw.choice(WORDS)}
        messages.append(reply | ({"weight": 0} if is_agent and draw.random() < 0.3 else {}))
    return {"messages": messages}


@pytest.mark.parametrize("max_length", [700, 50_000])
@pytest.mark.parametrize(
    ("template", "is_agent"),
    [
        *[(name, False) for name in ("smollm2", "mistral_v2", "deepseek_r1_distill", "raw")],
        *[(name, True) for name in ("qwen3", "glm4_7", "gemma4_v5")],
        pytest.param(NUMBERING, False, id="numbering"),
    ],
)
def test_windows_give_the_tokens_of_whole_renderings(template, is_agent, max_length, monkeypatch):
    tokens, row = (
        tokens_of(template, max_length),
        conversation(8 if is_agent else 30, is_agent=is_agent),
    )
    monkeypatch.setattr(segments, "SHORT", 4)
    in_windows = tokens.encode(row)
    monkeypatch.setattr(segments, "SHORT", 10**6)
    whole = tokens.encode(row)
    assert whole.examples and in_windows.examples == whole.examples
    assert (in_windows.cut_trained_tokens > 0) == (whole.cut_trained_tokens > 0)


@pytest.mark.parametrize(("template", "max_length"), [("smollm2", 10**6), ("qwen3", 500)])
def test_twice_the_turns_render_about_twice_the_messages(template, max_length, monkeypatch):
    tokens, render, rendered = tokens_of(template, max_length), dialect.render, []

    def counting(tokenizer, messages, *rest, **options):
        rendered[-1] += len(messages)
        return render(tokenizer, messages, *rest, **options)

    monkeypatch.setattr(dialect, "render", counting)
    for exchanges in (200, 400):
        rendered.append(0)
        row = tokens.encode(chat(*["Say red.", "red"] * exchanges))
        trained = sum(sum(sequence.trained) for sequence in row.examples[0])
        one = sum(tokens.sequences(chat("Say red.", "red"))[0].trained)
        assert trained + row.cut_trained_tokens == exchanges * one
    assert rendered[1] < 2.3 * rendered[0]
