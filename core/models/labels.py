"""A classifier's labels, which its config holds, and how a row's label finds one of them."""

import re
import unicodedata
from typing import Any

from core.models.config import load_config
from core.spec.plan import Start

LABEL_FIELDS = ("id2label", "label2id", "problem_type")
SINGLE_LABEL = (None, "single_label_classification")  # the values of `problem_type` that mean it


def label_names(start: Start) -> list[str]:
    """Returns a classifier's labels, in the order of its outputs."""
    named = load_config(start.base, start.config_overrides).id2label
    return [str(named[number]) for number in sorted(named)]


def label_overrides(start: Start, labels: list[str]) -> dict[str, Any]:
    """Returns the config overrides that give the start's model a head for these labels."""
    overrides: dict[str, Any] = {
        "id2label": {str(number): name for number, name in enumerate(labels)},
        "label2id": {name: number for number, name in enumerate(labels)},
    }
    if load_config(start.base, {}).problem_type not in SINGLE_LABEL:
        overrides["problem_type"] = None
    return overrides


def normal_label(text: str) -> str:
    """Returns one spelling of a label that programs save in several, such as 1.0 or TRUE."""
    name = unicodedata.normalize("NFC", text.strip())
    if name.lower() in ("true", "false"):
        return name.lower()
    return re.sub(r"^(-?[0-9]+)\.0$", r"\1", name)


def is_integer(name: str) -> bool:
    return re.fullmatch(r"-?[0-9]{1,18}", name) is not None


def label_ids(labels: list[str]) -> dict[str, int]:
    """Returns the output for each way in which a row can give a label.

    A row can give its name or, unless some names are integers themselves, its number.
    """
    ids = {normal_label(name): number for number, name in enumerate(labels)}
    ids |= {name: number for number, name in enumerate(labels)}
    if not any(map(is_integer, labels)):
        ids |= {str(number): number for number in range(len(labels))}
    return ids
