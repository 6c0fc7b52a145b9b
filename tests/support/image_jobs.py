"""Rows of a task that only their images decide, and plain transformers' results on such rows."""

import torch
from transformers import AutoModelForImageTextToText, AutoTokenizer

from core.models import sources
from core.models.processor import load_processor
from tests.support.images import asking, drawn

COLOURS = ("red", "green", "blue")
GRPO = {
    "name": "grpo",
    "group_size": 4,
    "max_new_tokens": 6,
    "beta": 0.1,
    "graders": [{"type": "regex", "pattern": "e", "include_thinking": True}],
}


def picture(number):
    """Returns a picture of its own for each number, in one of two sizes."""
    image = drawn(COLOURS[number % 3], (96, 64) if number % 2 else (64, 64))
    image.putpixel((number % 64, 60), (0, 0, 0))
    return image


def _answer(text):
    return {"role": "assistant", "content": text}


def colour_rows(count, kind="sft"):
    """Returns rows that differ only in their images and completions."""
    rows = []
    for number in range(count):
        prompt = [asking(picture(number), "Which colour?")]
        right, wrong = COLOURS[number % 3], COLOURS[(number + 1) % 3]
        by_kind = {
            "sft": {"messages": [*prompt, _answer(right)]},
            "dpo": {"prompt": prompt, "chosen": [_answer(right)], "rejected": [_answer(wrong)]},
            "grpo": {"prompt": prompt, "answer": right},
        }
        rows.append(by_kind[kind])
    return rows


class PlainModel:
    """A model in plain transformers, which is given its own processor's output."""

    def __init__(self, folder):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        source, config = sources.local(folder), self.model.config
        # This is transformers' own class, without the video part that needs torchvision.
        self.processor = load_processor(source, self.tokenizer, config, None).processor

    def inputs(self, parts, asks=True):
        """Returns the inputs for a user's turn of texts and pictures."""
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else {"type": "image"}
            for part in parts
        ]
        messages = [{"role": "user", "content": content}]
        text = self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=asks
        )
        pictures = [part for part in parts if not isinstance(part, str)]
        images = {"images": [pictures]} if pictures else {}
        made = self.processor(text=[text], add_special_tokens=False, return_tensors="pt", **images)
        return dict(made)
