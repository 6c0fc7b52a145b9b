"""A tiny model that knows how to call a tool but seldom does, and environments for it."""

import json
import random
from functools import cache

import torch
import transformers

from tests.support.tiny import MARKERS, WORDS, make_model, make_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% for tool in tools or [] %}<|system|>{{ tool.function.name }}<|end|>"
    "{% endfor %}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>"
    '{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}'
    "</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Few tokens for a call keep the tests quick.
PIECES = ['{"name": "look_in", "arguments": {"box": "', '"}}', "look_in", "What is in ", *WORDS]
BOXES = [f"{first} {second}" for first in WORDS for second in WORDS]
CONTENTS = dict(zip(BOXES, random.Random(7).choices(WORDS, k=len(BOXES)), strict=True))
ROWS = [{"prompt": f"What is in {box}?", "completion": CONTENTS[box]} for box in BOXES]
CALLING_SHARE = 0.3
TOOL_FILE = f'''
CONTENTS = {json.dumps(CONTENTS)}

def look_in(box: str) -> str:
    """Says what a box holds."""
    return CONTENTS[box]

TOOLS = [look_in]
'''


@cache
def make_agent(folder):
    """Trains a model that calls the tool 3 times in 10, and otherwise guesses.

    The boxes' contents are random in each of its rows, so it knows nothing of `CONTENTS`.
    """
    markers = [*MARKERS, "<|tool|>", "<tool_call>", "</tool_call>"]
    tokenizer = make_tokenizer(template=TEMPLATE, markers=markers)
    tokenizer.add_tokens(PIECES)
    make_model(folder, tokenizer=tokenizer, initializer_range=0.05)
    model, draw = transformers.AutoModelForCausalLM.from_pretrained(folder), random.Random(0)
    optimizer, steps = torch.optim.AdamW(model.parameters(), lr=4e-3), 150
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    for _ in range(steps):
        rows = [torch.tensor(_conversation(tokenizer, draw)) for _ in range(24)]
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        model(input_ids=labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    return folder


def _conversation(tokenizer, draw):
    box, word = draw.choice(BOXES), draw.choice(WORDS)
    messages = [{"role": "user", "content": f"What is in {box}?"}]
    if draw.random() < CALLING_SHARE:
        call = {"function": {"name": "look_in", "arguments": {"box": box}}}
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "content": word})
    messages.append({"role": "assistant", "content": word})
    tools = [{"function": {"name": "look_in"}}]
    return tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]


def agent_algorithm(environment, name="grpo", **settings):
    defaults = {"graders": ["exact"], "group_size": 8, "max_new_tokens": 12}
    return {"name": name, "environment": {"max_turns": 3} | environment} | defaults | settings
