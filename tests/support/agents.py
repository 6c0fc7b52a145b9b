"""A tiny model that knows how to call a tool but seldom does, and environments for it."""

import json
import random
from functools import cache

import torch
import transformers

from core.engine.batches import collate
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
CALLING_SHARE, STEPS = 0.3, 200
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
    make_model(folder, tokenizer=tokenizer, initializer_range=0.1)
    model, draw = transformers.AutoModelForCausalLM.from_pretrained(folder), random.Random(0)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.2, STEPS)
    for step in range(STEPS):
        share = 1 if step < STEPS - 30 else CALLING_SHARE  # It first learns how to call.
        rows = [_conversation(tokenizer, draw, share) for _ in range(16)]
        batch = collate(rows, pad_id=0)
        model(input_ids=batch["input_ids"], labels=batch["labels"]).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    return folder


def _conversation(tokenizer, draw, calling_share):
    box, word = draw.choice(BOXES), draw.choice(WORDS)
    parts = [f"<s><|system|>look_in<|end|><|user|>What is in {box}?<|end|><|assistant|>"]
    if draw.random() < calling_share:
        call = json.dumps({"name": "look_in", "arguments": {"box": box}})
        parts += [f"<tool_call>{call}</tool_call><|end|>", f"<|tool|>{word}<|end|><|assistant|>"]
    encoded = tokenizer([*parts, f"{word}<|end|>"], add_special_tokens=False)["input_ids"]
    trained = [number % 2 == 1 for number, ids in enumerate(encoded) for _ in ids]
    return {"input_ids": [[token for ids in encoded for token in ids]], "trained": [trained]}


def agent_algorithm(environment, name="grpo", **settings):
    defaults = {"graders": ["exact"], "group_size": 8, "max_new_tokens": 12}
    return {"name": name, "environment": {"max_turns": 3} | environment} | defaults | settings
