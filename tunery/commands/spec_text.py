"""Reads a spec's values from YAML or JSON, without YAML's surprising types.

YAML reads 007 as 7, 0x1F as 31 and 2026-01-02 as a date. Here a value is a number, a boolean or
null only if it would be one in JSON. The parser is ruamel.yaml, which is a third of PyYAML's size.
"""

import json
import re
import sys
from pathlib import Path
from typing import Any

from ruamel import yaml
from ruamel.yaml.composer import Composer
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.resolver import VersionedResolver

from tunery.errors import TuneryError

MAX_SPEC_BYTES = 2**20
_WHOLE = r"[-+]?(0|[1-9][0-9]*)"
_PLAIN = {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": _WHOLE,
    "float": rf"({_WHOLE}(\.[0-9]*)?|[-+]?\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}
_TAG = "tag:yaml.org,2002:"


class _Resolver(VersionedResolver):
    """Gives unquoted values JSON's types."""

    processing_version = (1, 2)
    versioned_resolver = {
        None: [(_TAG + kind, re.compile(rf"({pattern})\Z")) for kind, pattern in _PLAIN.items()]
    }


class _Composer(Composer):
    """Reads every key as text, and refuses the mappings that would lose a value."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set[str]()
        for key, value in node.value:
            if problem := _problem(key, value, seen):
                raise MarkedYAMLError(None, None, problem, key.start_mark)
            seen.add(key.value)
            key.tag = key.tag if key.tag == f"{_TAG}merge" else f"{_TAG}str"
        return node


def _problem(key: yaml.Node, value: yaml.Node, seen: set[str]) -> str | None:
    if not isinstance(key, yaml.ScalarNode):
        return "a key is not text"
    if key.value in seen:
        return f"the key '{key.value}' is given twice"
    # YAML reads it as null, so a `lora:` whose fields are commented out would train all weights.
    if value.tag == f"{_TAG}null" and not value.value:
        return f"the key '{key.value}' has no value; give one, write null, or leave it out"
    return None


def read_spec(name: str) -> dict[str, Any]:
    """Reads a spec from a YAML or JSON file, or from standard input if the name is `-`."""
    with sys.stdin.buffer if name == "-" else Path(name).open("rb") as file:
        raw = file.read(MAX_SPEC_BYTES + 1)
    place = "Standard input" if name == "-" else name
    try:
        if len(raw) > MAX_SPEC_BYTES:
            raise ValueError(f"it has more than {MAX_SPEC_BYTES:,} bytes")
        spec = parse(
            raw.decode(json.detect_encoding(raw)), only_json=name.lower().endswith(".json")
        )
        if not isinstance(spec, dict):
            raise ValueError("it holds no fields, such as `model` and `data`")
    except ValueError as error:
        message = f"{place} cannot be read as a spec: {error}."
        raise TuneryError(message, code="invalid_spec") from error
    return spec


def parse(text: str, *, only_json: bool = False, has_lines: bool = True) -> Any:
    """Parses JSON or YAML. JSON goes first, as YAML refuses tabs and splits escaped emoji."""
    try:
        try:
            return json.loads(text, object_pairs_hook=_unique, parse_constant=str)
        except json.JSONDecodeError:
            if only_json:
                raise
        loader = yaml.YAML(typ="safe", pure=True)
        loader.Resolver, loader.Composer = _Resolver, _Composer
        loader.composer.warn_double_anchors = False  # YAML allows them
        return loader.load(text)
    except MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" (line {mark.line + 1}, column {mark.column + 1})" if mark and has_lines else ""
        raise ValueError(f"{error.problem}{where}") from error
    except (yaml.YAMLError, RecursionError, AssertionError) as error:  # the last for `%YAML 1.9`
        raise ValueError(str(error).partition("\n")[0]) from error


def scalar(text: str) -> Any:
    is_typed = any(re.fullmatch(_PLAIN[kind], text) for kind in ("null", "bool", "int", "float"))
    return parse(text) if is_typed and text else text


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key '{key}' is given twice")
        found[key] = value
    return found
