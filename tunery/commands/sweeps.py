"""Applies `--set` to a spec. Several values for one field make a sweep."""

import copy
import itertools
import json
import math
import os
import re
import secrets
from typing import Any, NamedTuple

from tunery.commands.base import UsageError
from tunery.commands.spec_text import parse, scalar
from tunery.local_paths import DATA_FIELDS

MAX_JOBS = 100
# These fields hold prose, which may contain commas or look like a number. It is taken literally,
# unless it is in quotes.
_PROSE = re.compile(
    r"name|metadata\..+"
    r"|data\.((train|eval)\.\d+\.)?(name|system_prompt|prompt_template|delimiter|sheet)"
    r"|.+\.graders\.\d+\.(rubric|messages\.\d+\.content)"
    r"|special_tokens\.(bos|eos|pad)|.+\.graders\.\d+\.(name|pattern|reference|input|formula)"
    r"|trackers\.\d+\.(name|project|entity|experiment|tags\..+)"
)
_IN_QUOTES = r"""("([^"\\]|\\.)*"|'([^']|'')*')"""
_QUOTED = re.compile(rf"{_IN_QUOTES}(\s*,\s*({_IN_QUOTES}|null))*")
_NAMES = re.compile(
    r"(.+\.)?(model|base_model|baseline|revision)|data\.columns(\..+)?"
    r"|data\.(train|eval)(?!\.\d+\.(weight|max_rows)$)(\..+)?"
)
# The sections that a spec may give as one word, and the field that this word is.
_SHORTHANDS = {"algorithm": "name", "algorithm.objective": "name", "quantization": "method"}
# Each field on the left has an effect only while the one on the right is null.
_OVERRULED_BY = {
    "training.epochs": "training.max_steps",
    "data.eval_fraction": "data.eval",
    "data.max_eval_rows": "data.eval",
}


class Variant(NamedTuple):
    spec: dict[str, Any]
    label: str
    """The values that tell it from the rest of its sweep. Empty if there is no sweep."""


def split_setting(text: str) -> tuple[str, list[Any]]:
    key, equals, value = text.partition("=")
    if not (equals and all(key.split("."))):
        raise UsageError(f"--set takes FIELD=VALUE, such as training.epochs=2, not '{text}'.")
    return key, values_of(key, value)


def values_of(key: str, text: str) -> list[Any]:
    """Parses the value of a `--set`. Commas separate a sweep's values; brackets make one list."""
    is_jinja = key == "chat_template" and ("{{" in text or "{%" in text)
    if (is_jinja or _PROSE.fullmatch(key)) and not _QUOTED.fullmatch(text):
        return [None if text == "null" and not key.startswith("metadata.") else text]
    if key in DATA_FIELDS and os.path.isfile(text):  # noqa: PTH113 (Path's raises for a long name)
        return [text]
    try:
        values = _split(key, text)
    except ValueError as error:
        message = f"{key}: '{text}' cannot be read: {error}. Put text in quotes."
        raise UsageError(message, key) from error
    if any(value in values[:index] for index, value in enumerate(values)):
        raise UsageError(f"{key}: '{text}' has a value twice.", key)
    return values


def _split(key: str, text: str) -> list[Any]:
    if re.search(r"""(^|,)\s*["'\[{]""", text):
        return list(parse(f"[{text}]", has_lines=False))
    if "" in (words := [word.strip() for word in text.split(",")]):
        raise UsageError(f'{key}: a value is missing. Give null, or "" for empty text.', key)
    return [w if _NAMES.fullmatch(key) and w != "null" else scalar(w) for w in words]


def check_each_is_set_once(settings: list[tuple[str, list[Any]]]) -> None:
    keys = [key for key, _ in settings]
    for key in keys:
        if keys.count(key) > 1:
            raise UsageError(f"{key} is set twice. For a sweep, join its values by commas.", key)


def variants(spec: dict[str, Any], settings: list[tuple[str, list[Any]]]) -> list[Variant]:
    """Returns a spec for each combination of the values."""
    check_each_is_set_once(settings)
    keys = [key for key, _ in settings]
    if (count := math.prod(len(values) for _, values in settings)) > MAX_JOBS:
        raise UsageError(f"These values make {count:,} jobs, and a sweep may have {MAX_JOBS}.")
    swept = _short_names([key for key, values in settings if len(values) > 1])
    sweep_id, found = f"sweep-{secrets.token_hex(6)}", []
    for values in itertools.product(*(values for _, values in settings)):
        chosen = dict(zip(keys, values, strict=True))
        parts = {key: f"{short}={shown(chosen[key])}" for key, short in swept.items()}
        label = " ".join(parts.values())
        suffix = " ".join(part for key, part in parts.items() if key != "name")
        _check_all_count(changed := _changed(spec, chosen), chosen)
        found.append(Variant(_tagged(changed, sweep_id, suffix) if swept else changed, label))
    return found


def _changed(spec: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    spec = copy.deepcopy(spec)
    for key in sorted(chosen, key=lambda key: key.count(".")):  # a section, then its fields
        parts = key.split(".", 1 if key.startswith("metadata.") else -1)
        section: Any = spec
        for depth, part in enumerate(parts[:-1], 1):
            path, place = ".".join(parts[:depth]), _place(section, part, key)
            inner = section[place] if isinstance(section, list) else section.get(place)
            if isinstance(inner, str) and path in _SHORTHANDS:
                inner = {_SHORTHANDS[path]: inner}
            elif inner is None and path not in chosen:
                inner = {}
            if not isinstance(inner, dict | list):
                raise UsageError(f"{key} cannot be set, since {path} is {shown(inner)}.", key)
            # A copy, since a YAML alias makes two places one object.
            section[place] = section = copy.copy(inner)
        place, value = _place(section, parts[-1], key), copy.deepcopy(chosen[key])
        if key in _SHORTHANDS and isinstance(value, str) and isinstance(value_at(spec, key), dict):
            value = section[place] | {_SHORTHANDS[key]: value}  # keep the section's other settings
        section[place] = value
    return spec


def _check_all_count(spec: dict[str, Any], chosen: dict[str, Any]) -> None:
    for key, other in _OVERRULED_BY.items():
        if key in chosen and (value := value_at(spec, other)) is not None:
            fix = "Leave one out." if other in chosen else f"Add --set {other}=null."
            raise UsageError(f"{key} has no effect, since {other} is {shown(value)}. {fix}", key)


def value_at(spec: Any, key: str) -> Any:
    for part in key.split("."):
        spec = spec.get(part) if isinstance(spec, dict) else None
    return spec


def _place(section: Any, part: str, key: str) -> Any:
    if isinstance(section, dict):
        return part
    if not (part.isdecimal() and int(part) < len(section)):
        raise UsageError(f"{key}: '{part}' is no place in a list of {len(section)}, from 0.", key)
    return int(part)


def _tagged(spec: dict[str, Any], sweep_id: str, suffix: str) -> dict[str, Any]:
    """Returns the spec with its sweep's label, and with `suffix` added to its name.

    A `sweep` label that the user set stays, so that a later sweep can add to an earlier one.
    """
    metadata, name = spec.get("metadata") or {}, f"{spec.get('name') or ''} {suffix}".strip()
    if isinstance(metadata, dict):
        metadata = {"sweep": sweep_id} | metadata
    return spec | {"metadata": metadata, "name": name if len(name) <= 200 else f"{name[:199]}…"}


def _short_names(keys: list[str]) -> dict[str, str]:
    last = [key.rpartition(".")[2] for key in keys]
    return {key: end if last.count(end) == 1 else key for key, end in zip(keys, last, strict=True)}


def shown(value: Any) -> str:
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)
