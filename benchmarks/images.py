"""Teaches SmolVLM code words for the colours of drawn shapes, through the API.

    python -m benchmarks.images [--steps 24]

Every row has the same question, so only its image tells the word. The merged export then answers
new images in plain transformers.
"""

import argparse
import random
import tempfile
from pathlib import Path

from PIL import Image, ImageDraw

from tests.support.images import image_row
from tests.support.stack import Stack
from tests.support.tiny import jsonl

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
WORDS = {"red": "alpha", "green": "bravo", "blue": "delta"}
QUESTION = "What is the code word?"
SIDE = 512  # one tile


def drawings(count: int, seed: int) -> list[tuple[Image.Image, str]]:
    """Returns circles and squares of random size and place, each with its colour's word."""
    draw, found = random.Random(seed), []
    for number in range(count):
        colour, size = list(WORDS)[number % len(WORDS)], draw.randint(120, 300)
        left, top = (draw.randint(0, SIDE - size) for _ in range(2))
        picture = Image.new("RGB", (SIDE, SIDE), "white")
        pen = ImageDraw.Draw(picture)
        draw.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), fill=colour)
        found.append((picture, WORDS[colour]))
    return found


def answers_in_transformers(folder: Path, pictures: list[Image.Image], settings: dict) -> list[str]:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    model = AutoModelForImageTextToText.from_pretrained(folder)
    processor = AutoProcessor.from_pretrained(folder)
    parts = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": parts}]
    text, answers = processor.apply_chat_template(messages, add_generation_prompt=True), []
    for picture in pictures:
        inputs = processor(text=[text], images=[[picture]], return_tensors="pt", **settings)
        new = model.generate(**inputs, max_new_tokens=6)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.decode(new, skip_special_tokens=True).strip())
    return answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=24, help="the steps, of three rows each")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as folder, Stack(Path(folder)) as stack:
        stack.start("serve", devices=None)
        data: dict = {"max_image_side": SIDE}
        for name, drawn in (("train", drawings(18, seed=0)), ("eval", drawings(12, seed=1))):
            rows = [image_row(picture, QUESTION, word) for picture, word in drawn]
            data[name] = stack.upload(jsonl(rows), f"{name}.jsonl")
        spec = {
            "model": MODEL,
            "data": data,
            "training": {"max_steps": steps, "batch_size": 3},
            "evaluation": {"answers": 12, "max_new_tokens": 6, "general_text": False},
        }
        job = stack.succeed(stack.submit(spec), seconds=7200)["id"]
        plan, report = stack.get(f"/jobs/{job}")["plan"], stack.get(f"/jobs/{job}/report")
        peaks = [step["device_memory_bytes"] for step in stack.items(job, "metrics")]
        print(f"Memory: {plan['memory_bytes'] >> 20} MiB planned, {int(max(peaks)) >> 20} used")
        figures = {"loss": report["held_out"], "exact match": report["measures"]["exact_match"]}
        for name, change in figures.items():
            print(f"Held-out {name}: {change['before']:.3f} before, {change['after']:.3f} after")
        print(*report["notes"], *report["checks"], sep="\n", flush=True)

        pictures, words = zip(*drawings(6, seed=2), strict=True)
        merged, settings = stack.artifact_path(job, "merged"), plan["images"]["processor_settings"]
        answers = answers_in_transformers(merged, list(pictures), settings)
        right = sum(answer == word for answer, word in zip(answers, words, strict=True))
        print(f"In plain transformers: {right} of {len(words)} right, {answers}")


if __name__ == "__main__":
    main()
