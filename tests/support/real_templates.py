"""The real chat templates that trl ships, each on a small tokenizer that has its markers."""

import re
from functools import cache
from pathlib import Path

import trl

from tests.support.tiny import make_tokenizer

FOLDER = Path(trl.__file__).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
# The stop tokens of these families, as their generation configs list them.
STOPS = [
    *("</s>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>", "<turn|>"),
    *("<|tool_response>", "<|return|>", "<|call|>", "<｜end▁of▁sentence｜>", "</assistant>"),
    *("<|END_OF_TURN_TOKEN|>", "<|content_model_end_sampling|>", "<end_of_utterance>"),
]
FAMILY_STOPS = {"glm": ["<|user|>", "<|observation|>"], "phi": ["<|end|>"]}
_MARKER = re.compile(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|</?think>|</assistant>|<\w+_of_\w+>")


@cache
def template_text(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_and_stops(name):
    markers = sorted(set(_MARKER.findall(template_text(name))))
    stops = [stop for stop in STOPS + FAMILY_STOPS.get(name[:3], []) if stop in [*markers, "</s>"]]
    return make_tokenizer(template=template_text(name), markers=markers), stops
